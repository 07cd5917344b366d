"""Follows the loads with which another connector fetches a prompt's KV from another engine."""

import logging
from dataclasses import replace

from kvresume.bridge.layout import Tables
from kvresume.bridge.outbox import LogLine, Outbox
from kvresume.bridge.request import Request
from kvresume.connectors.vllm import compat
from kvresume.connectors.vllm.namespace import Namespace
from kvresume.connectors.vllm.new_blocks import NewBlocks
from kvresume.connectors.vllm.protocols import WorkerOutput
from kvresume.connectors.vllm.resets import Resets


class RemoteKv:
    """For the scheduler's thread.

    Such KV is stored only if the other engine reports our namespace. It could otherwise have
    other weights, or leave another request's tokens in the rest of the last block.
    """

    def __init__(
        self, namespace: Namespace, new_blocks: NewBlocks, resets: Resets, outbox: Outbox
    ) -> None:
        self._namespace, self._new_blocks = namespace, new_blocks
        self._resets, self._outbox = resets, outbox
        self.loading: dict[str, tuple[Request, Tables]] = {}
        """Each load's request, and the blocks that will hold nobody else's tokens once it ends."""

    def began(self, request: Request, tables: Tables) -> None:
        conversation = request.conversation
        if conversation.hints.namespace != self._namespace.id:
            conversation.hints, tables = replace(conversation.hints, save=False), ()
            self._resets.outdated.add(request.handle)  # or a later request would save its blocks
            kind = "its KV comes from an engine that didn't report this namespace"
            text = f"request {request.id!r} won't be cached, as {kind}"
            self._outbox.log.append(LogLine(logging.WARNING, kind, text))
        self.loading[request.id] = request, tables

    def workers_reported(self, output: WorkerOutput) -> None:
        if output.invalid_block_ids or output.failed_recving:  # such a block keeps its old bytes
            self.loading = {name: (request, ()) for name, (request, _) in self.loading.items()}
        for request_id in self.loading.keys() & (output.finished_recving or ()):
            request, tables = self.loading.pop(request_id)
            self._new_blocks.came_erased(tables)
            # If the load has failed, the store may have the prompt. But a prefill engine's NIXL
            # would offer its load again, and never start it.
            if request.conversation.hints.remote_prefill:
                compat.allow_another_load(request.handle)

    def vouched_namespace(self, request: Request, tables: Tables, kv_tokens: int) -> str | None:
        """For an ended request's response: our namespace's id, if others may store its KV.

        The id says nothing of which files a LoRA adapter was loaded from.
        """
        is_current = request.run is not None and request.run.namespace == self._namespace.key
        is_doubted = request.handle in self._resets.outdated or request.handle.lora_request
        if is_current and not (is_doubted or self._new_blocks.has_foreign_tail(tables, kv_tokens)):
            return self._namespace.id
        return None
