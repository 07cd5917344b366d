"""Our part in vLLM's API server: it finds the session and request ids that vLLM ignores."""

import functools
import sys
from collections.abc import Callable
from typing import Any

from kvresume.connectors.log import logger
from kvresume.connectors.vllm import patches
from kvresume.connectors.vllm.request_ids import carry_client_id
from kvresume.connectors.vllm.session_ids import session_id_of
from kvresume.connectors.vllm.support import has


def name_conversations(is_ours: Callable[[Any], bool]) -> None:
    """``is_ours`` gets an engine's KV transfer config.

    The API server imports its handlers before it loads plugins. Other processes don't need them.
    """
    module, _, name = patches.SERVING.partition(":")
    if serving_class := getattr(sys.modules.get(module), name, None):
        patches.read_clients_ids(
            serving_class,
            lambda config: is_ours(config) and _is_supported(),
            _find,
            carry_client_id,
            _failed,
        )


def _is_supported() -> bool:
    if missing := [need for need in patches.FOR_SESSION_IDS if not has(patches.SERVING, need)]:
        _warn(f"this vLLM is missing APIs: {', '.join(missing)}")
    return not missing


def _find(raw_request: Any) -> str | None:
    # Starlette keeps the body that FastAPI has parsed. Its ``json()`` would have to be awaited.
    return session_id_of(raw_request.headers, vars(raw_request).get("_json"))


def _failed(error: Exception) -> None:
    """The error's own text isn't logged, as it might quote a prompt."""
    _warn(f"internal error ({type(error).__name__})")


@functools.cache
def _warn(cause: str) -> None:
    """Once for each cause."""
    logger.warning("can't read clients' names for conversations: %s", cause)
