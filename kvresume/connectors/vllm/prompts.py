"""Reads from a vLLM request everything that decides its KV bytes."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kvresume.bridge.keys import Adapter, Media, Prompt
from kvresume.connectors.vllm.protocols import Config, Request
from kvresume.connectors.vllm.session_ids import session_and_label


@dataclass(frozen=True)
class _Embeddings:
    """Lazy, so that the scheduler's thread doesn't pay for them."""

    rows: torch.Tensor
    is_token: Sequence[bool] | None

    def __iter__(self) -> Iterator[tuple[int, memoryview]]:
        rows = self.rows.detach().cpu().contiguous().view(torch.uint8).numpy()
        for position, row in enumerate(rows):
            if not (self.is_token and self.is_token[position]):
                yield position, row.data


def is_cacheable(request: Request, vllm_config: Config) -> bool:
    if request.resumable:
        return False  # streaming input rewrites its own tokens
    media = vllm_config.model_config.multimodal_config
    # With both of its caches off, vLLM names media by a counter instead of hashing them.
    return not request.mm_features or bool(
        vllm_config.cache_config.enable_prefix_caching or (media and media.mm_processor_cache_gb)
    )


def prompt_of(request: Request, num_tokens: int, namespace: bytes) -> Prompt:
    lora = request.lora_request
    embeddings = request.prompt_embeds
    session, label = session_and_label(request.session_id)
    return Prompt(
        namespace,
        tokens=request.all_token_ids[:num_tokens],
        salt=request.cache_salt,
        adapter=_adapter(lora) if lora else None,
        media=[
            Media(item.mm_position.offset, item.mm_position.length, item.identifier)
            for item in request.mm_features
        ],
        embeddings=()
        if embeddings is None
        else _Embeddings(embeddings, request.prompt_is_token_ids),
        conversation=session,
        label=label,
    )


def _adapter(lora: Any) -> Adapter:
    return Adapter(lora.lora_int_id, lora.lora_path, lora.load_inplace)
