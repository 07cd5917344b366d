"""What a request's ``kv_transfer_params`` tell us, and what its response's get from us.

docs/retention.md lists the hints that a client may give.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

MAX_KEEP_SECONDS = 3600


@dataclass(frozen=True)
class Hints:
    save: bool = True
    last_turn: bool = False
    keep_seconds: float = 0
    read_from: str | None = None
    retain: Mapping[str, float] = field(default_factory=dict)
    """Seconds to keep the conversation, by the keep's name. These three are from ``kv_hints``."""
    release: frozenset[str] = frozenset()
    """The named keeps that end as this request arrives."""
    invalidate: frozenset[str] = frozenset()
    """The named keeps that end with their conversations, unless those have another keep."""
    remote_prefill: bool = False
    """A prefill engine has computed the prompt, and another connector is to fetch its KV."""
    remote_decode: bool = False
    """This is the prefill engine. Its one token is thrown away, and a decode engine replies."""
    has_remote_kv: bool = False
    """It names another engine's blocks: a prefill engine's, or a decode engine's of last turn."""
    namespace: str | None = None
    """From that engine's ``Report``."""

    @property
    def stores(self) -> bool:
        return self.save and not self.last_turn


_IS_VALID: dict[str, Callable[[Any], bool]] = {
    "save": lambda value: isinstance(value, bool),
    "last_turn": lambda value: isinstance(value, bool),
    "keep_seconds": lambda value: type(value) in (int, float) and 0 <= value <= MAX_KEEP_SECONDS,
    "read_from": lambda value: value == "store",
}
_COUNTS = "restored_tokens", "store_tokens"


@dataclass(frozen=True)
class Report:
    """What a response says. A proxy passes a prefill engine's on, in the decode request."""

    restored_tokens: int = 0
    store_tokens: int = 0
    hints: Hints = field(default_factory=Hints)
    namespace: str | None = None
    """The engine's namespace id, if another engine may store the KV that it fetches."""

    def as_params(self) -> dict[str, Any]:
        own: dict[str, Any] = {name: getattr(self, name) for name in _COUNTS}
        if self.hints.remote_decode:
            own |= {name: value for name in _IS_VALID if (value := getattr(self.hints, name))}
            own["save"] = self.hints.save
        if self.namespace:
            own["namespace"] = self.namespace
        return {"kvresume": own}


def parse_hints(params: object) -> tuple[Hints, int]:
    """From a request's ``kv_transfer_params``. Also returns how many hints were ignored."""
    params = params if isinstance(params, dict) else {}
    given = params.get("kvresume")
    hints = Hints(
        remote_prefill=bool(params.get("do_remote_prefill")),
        remote_decode=bool(params.get("do_remote_decode")),
        has_remote_kv=bool(params.get("do_remote_prefill") or params.get("remote_block_ids")),
    )
    if not isinstance(given, dict):
        return hints, int(given is not None)
    valid = {
        name: given[name]
        for name, check in _IS_VALID.items()
        if name in given and check(given[name])
    }
    ignored = given.keys() - {*valid, *_COUNTS, "namespace"}
    return replace(hints, **valid, namespace=given.get("namespace")), len(ignored)
