"""A client's ``X-Request-Id``, on its way from ``/v1/responses`` to the scheduler.

vLLM's other routes make the engine's request id from that header. This one ignores it, and returns
the engine's id as the response's, so the header travels among the request's extra arguments.
"""

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from kvresume.connectors.vllm.protocols import Request

_ARGUMENT = "kvresume_request_id"


def carry_client_id(request: Any, raw_request: Any) -> None:
    """For the API server, before it makes the request's sampling parameters."""
    if client_id := raw_request.headers.get("x-request-id"):
        request.vllm_xargs = (request.vllm_xargs or {}) | {_ARGUMENT: client_id}


def client_id_of(request: "Request") -> str | None:
    """For the engine."""
    arguments = request.sampling_params.extra_args if request.sampling_params else None
    client_id = (arguments or {}).get(_ARGUMENT)
    return client_id if isinstance(client_id, str) else None
