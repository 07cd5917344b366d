"""Puts a size in a user's terms: how many conversations it holds, and whether that helps."""

from dataclasses import dataclass

from kvresume.bridge.layout import Layout
from kvresume.connectors.directory.sizes import Sizes
from kvresume.settings import size_text

CONVERSATION_TOKENS = 100_000
"""A coding agent's history, well into its task."""


@dataclass(frozen=True)
class Yardstick:
    conversation_tokens: int
    conversation_bytes: int
    block_bytes: int
    """What a block of the largest group takes."""
    pool_bytes: int
    """What the pool's blocks would take. It is 0 if the pool's size is unknown."""

    @classmethod
    def of(
        cls, layout: Layout, max_tokens: int, pool_blocks: int, *, is_lasting: bool
    ) -> "Yardstick":
        """With a lasting store, pages that are equal on several ranks count once."""
        sizes = Sizes(layout, layout.page_bytes) if is_lasting else Sizes.in_memory(layout)
        writers = layout.writers if is_lasting else None
        num_tokens = min(max_tokens, CONVERSATION_TOKENS)
        blocks = [group.live_blocks(num_tokens) for group in layout.groups]
        block_bytes = max(sizes.block_bytes(writers))
        size_bytes = max(sizes.total_bytes(blocks, writers), block_bytes)  # at a chunk's end
        return cls(num_tokens, size_bytes, block_bytes, pool_blocks * block_bytes)

    def holds(self, room_bytes: int) -> str:
        count = max(room_bytes, 0) * 10 // self.conversation_bytes / 10
        number = f"{int(count):,}" if count >= 10 else f"{count:g}"
        return f"{number} conversation{'s' * (count != 1)} of {self.conversation_tokens:,} tokens"

    def shortfall(self, room_bytes: int) -> str | None:
        """Why the place that keeps checkpoints is too small to help, if it is."""
        if room_bytes < self.conversation_bytes:
            return f"one conversation takes {size_text(self.conversation_bytes)}"
        if room_bytes < self.pool_bytes:
            return f"vLLM's own pool holds more, {size_text(self.pool_bytes)}"
        return None
