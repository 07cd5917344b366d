"""Times prefills from admission to first token, under whatever else the engine is running."""

from dataclasses import dataclass
from typing import Any

from kvresume.bridge.costs import MIN_PREFILL_TOKENS, PrefillCost


@dataclass(frozen=True)
class _Prefill:
    request: Any
    num_tokens: int
    started_at: float


class Prefills:
    def __init__(self) -> None:
        self.cost = PrefillCost()
        self._timed: dict[str, _Prefill] = {}

    def __len__(self) -> int:
        return len(self._timed)

    def admitted(self, request: Any, hit_tokens: int, now: float) -> None:
        num_tokens = request.num_tokens - hit_tokens
        if num_tokens >= MIN_PREFILL_TOKENS and not request.num_output_tokens:
            self._timed[request.request_id] = _Prefill(request, num_tokens, now)

    def end_pass(self, now: float) -> None:
        for request_id, prefill in list(self._timed.items()):
            if prefill.request.num_output_tokens:
                self.stop(request_id, now)

    def stop(self, request_id: str, now: float) -> None:
        prefill = self._timed.pop(request_id, None)
        if prefill and prefill.request.num_output_tokens:
            self.cost.measured(prefill.num_tokens, now - prefill.started_at)
