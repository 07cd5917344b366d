"""Checks what a directory returned against the prompt's own keys. Nothing stored is trusted."""

from collections.abc import Sequence

from kvresume.bridge.keys import Prefixes
from kvresume.bridge.layout import Layout
from kvresume.bridge.manifest import Manifest, ManifestError, check_manifest, decode_manifest
from kvresume.connectors.directory.tree import Link


class ChainError(Exception):
    def __init__(self, manifest_id: bytes, cause: ManifestError) -> None:
        super().__init__(cause)
        self.manifest_id = manifest_id


def parse_chain(
    links: Sequence[Link], end_tokens: int, prefixes: Prefixes, layout: Layout
) -> list[Manifest]:
    """The manifests up to ``end_tokens``, oldest first."""
    ends = sorted({end_tokens, *(start for _, start, _ in links if 0 <= start < end_tokens)})
    keys = dict(zip(ends, prefixes.keys(ends), strict=True))
    chain = []
    for index, (manifest_id, start_tokens, encoded) in enumerate(links):
        try:
            manifest = decode_manifest(encoded)
            check_manifest(manifest, end_tokens, keys[end_tokens], layout)
            parent_id = links[index + 1].id if index + 1 < len(links) else None
            place = manifest_id, parent_id, start_tokens
            if (manifest.id, manifest.parent, manifest.start_tokens) != place:
                raise ManifestError("it is listed in the wrong place")
        except ManifestError as error:
            raise ChainError(manifest_id, error) from None
        chain.append(manifest)
        end_tokens = start_tokens
    return chain[::-1]
