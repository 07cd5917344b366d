"""Which stored pages go into which blocks."""

import itertools
from collections.abc import Iterator, Sequence

from kvresume.bridge.layout import Layout
from kvresume.bridge.manifest import Checkpoint
from kvresume.bridge.messages import Segment


def segments_of(
    checkpoint: Checkpoint, tokens: range, block_ids: Sequence[Sequence[int]], layout: Layout
) -> Iterator[Segment]:
    """``block_ids`` is the request's block table for each group, from its first token on."""
    for manifest, start, end in checkpoint.spans(tokens.start, tokens.stop):
        for index, group in enumerate(manifest.groups):
            blocks = layout.blocks(index, start, end)
            own = slice(blocks.start - group.first_block, blocks.stop - group.first_block)
            edges = [start, *layout.page_ends(index, start, end)]
            yield Segment(
                manifest.id,
                index,
                block_ids=[block_ids[index][block] for block in blocks],
                pages=[pages[own] for pages in group.ranks],
                page_tokens=[after - before for before, after in itertools.pairwise(edges)],
            )
