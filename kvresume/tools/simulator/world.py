"""The cost model. docs/sizing.md states it, and docs/benchmarks.md its measured error."""

from dataclasses import dataclass

COPY_CALL_SECONDS = 0.0005
DIRECTORY_CALL_SECONDS = 0.0005
EMPTY_STEP_SECONDS = 0.002


@dataclass
class World:
    """How long things take. The defaults are roughly an 8B model on one GPU."""

    prefill_tokens_per_second: float = 15_000
    decode_seconds: float = 0.02
    page_seconds: float = 2 * 2**20 / 20e9
    """To copy a page between the GPU and host memory."""
    batch_pages: int = 16
    disk_page_seconds: float = 2 * 2**20 / 4e9
    context_token_seconds: float = 0.0
    """What a decode step takes to read one token of a request's context."""
    request_seconds: float = 0.0
    """What it takes to read a request's windows or recurrent states."""

    def decode_step_seconds(self, num_requests: int, context_tokens: int) -> float:
        reads = num_requests * self.request_seconds + context_tokens * self.context_token_seconds
        return self.decode_seconds + reads

    def step_seconds(self, num_tokens: int) -> float:
        if not num_tokens:
            return EMPTY_STEP_SECONDS
        return self.decode_seconds + num_tokens / self.prefill_tokens_per_second

    def copy_seconds(self, num_pages: int) -> float:
        return COPY_CALL_SECONDS + num_pages * self.page_seconds

    def directory_seconds(self) -> float:
        return DIRECTORY_CALL_SECONDS
