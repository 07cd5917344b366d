"""What a client may say about a request. docs/retention.md lists the hints."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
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

    @property
    def stores(self) -> bool:
        return self.save and not self.last_turn


_IS_VALID: dict[str, Callable[[Any], bool]] = {
    "save": lambda value: isinstance(value, bool),
    "last_turn": lambda value: isinstance(value, bool),
    "keep_seconds": lambda value: type(value) in (int, float) and 0 <= value <= MAX_KEEP_SECONDS,
    "read_from": lambda value: value == "store",
}


def parse_hints(params: object) -> tuple[Hints, int]:
    """From a request's ``kv_transfer_params``. Also returns how many hints were ignored."""
    given = params.get("kvresume") if isinstance(params, dict) else None
    if not isinstance(given, dict):
        return Hints(), int(given is not None)
    valid = {
        name: given[name]
        for name, check in _IS_VALID.items()
        if name in given and check(given[name])
    }
    return Hints(**valid), len(given) - len(valid)
