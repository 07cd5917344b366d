"""Which stored pages go into which blocks."""

from collections.abc import Iterator, Sequence

from kvresume.bridge.layout import NULL_BLOCK, Layout
from kvresume.bridge.manifest import Checkpoint
from kvresume.bridge.messages import Segment


def segments_of(
    checkpoint: Checkpoint, local_tokens: int, block_ids: Sequence[Sequence[int]], layout: Layout
) -> Iterator[Segment]:
    """``block_ids`` is the request's block table for each group, from its first token on."""
    for index, (group, table) in enumerate(zip(layout.groups, block_ids, strict=True)):
        missing = group.missing_blocks(local_tokens, checkpoint.num_tokens)
        # The engine takes every block that it allocated for the load to be filled, and caches it.
        first = min(local_tokens // group.block_tokens, missing.start)
        allocated = [block for block in range(first, missing.stop) if table[block] != NULL_BLOCK]
        assert allocated == list(missing), f"the engine allocated other blocks in group {index}"
        sources = checkpoint.sources(index, group, missing)
        assert sources is not None
        for manifest, blocks in sources:
            yield Segment(
                manifest.id,
                index,
                block_ids=list(table[blocks.start : blocks.stop]),
                pages=manifest.groups[index].pages_of(blocks),
            )
