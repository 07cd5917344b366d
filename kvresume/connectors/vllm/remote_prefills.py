"""On a decode engine: follows the loads with which another connector fetches prefilled prompts."""

import logging
from dataclasses import replace

from kvresume.bridge.layout import Tables
from kvresume.bridge.outbox import LogLine, Outbox
from kvresume.bridge.request import Request
from kvresume.connectors.vllm import compat
from kvresume.connectors.vllm.namespace import Namespace
from kvresume.connectors.vllm.new_blocks import NewBlocks
from kvresume.connectors.vllm.protocols import WorkerOutput


class RemotePrefills:
    """For the scheduler's thread.

    Such KV is stored only if the prefill engine reports our namespace. It could otherwise have
    other weights, or leave another request's tokens in the rest of the last block.
    """

    def __init__(self, namespace: Namespace, new_blocks: NewBlocks, outbox: Outbox) -> None:
        self._namespace, self._new_blocks, self._outbox = namespace, new_blocks, outbox
        self.loading: dict[str, tuple[Request, Tables]] = {}
        """Each load's request, and the blocks that will hold nobody else's tokens once it ends."""

    def began(self, request: Request, tables: Tables) -> None:
        conversation = request.conversation
        if conversation.hints.stores and conversation.hints.namespace != self._namespace.id:
            conversation.hints = replace(conversation.hints, save=False)
            kind = "its prefill engine didn't report this namespace"
            text = f"request {request.id!r} won't be checkpointed, as {kind}"
            self._outbox.log.append(LogLine(logging.WARNING, kind, text))
        self.loading[request.id] = request, tables if conversation.hints.stores else ()

    def workers_reported(self, output: WorkerOutput) -> None:
        if output.invalid_block_ids or output.failed_recving:  # such a block keeps its old bytes
            self.loading = {name: (request, ()) for name, (request, _) in self.loading.items()}
        for request_id in self.loading.keys() & (output.finished_recving or ()):
            request, tables = self.loading.pop(request_id)
            self._new_blocks.came_erased(tables)
            compat.allow_another_load(request.handle)  # if it failed, the store may have the prompt
