"""Another connector beside ours, under vLLM's real MultiConnector."""

import copy
from dataclasses import dataclass
from typing import Any

from vllm.config import KVTransferConfig
from vllm.distributed.kv_transfer.kv_connector.v1 import base, multi_connector
from vllm.v1.outputs import KVConnectorOutput

from tests.rig.core import CheckedCore
from tests.rig.model import TagModel


@dataclass
class OtherLoad:
    end_tokens: int
    steps: float = 1
    """How many it takes. With 0 it is synchronous."""
    fails: bool = False
    request: Any = None
    start_tokens: int = 0
    tables: Any = None


class OtherConnector(base.KVConnectorBase_V1, base.SupportsHMA):
    """Its scheduler's side. ``claim`` gets a request, and returns a load or None."""

    def __init__(self, vllm_config, role, kv_cache_config):
        super().__init__(vllm_config, role, kv_cache_config)
        self.claim = lambda request: None
        self.loads = []
        self._offers = {}

    def get_num_new_matched_tokens(self, request, num_computed_tokens):
        if request.request_id not in self._offers:
            self._offers[request.request_id] = self.claim(request)
        load = self._offers[request.request_id]
        if load is None or load.request or load.end_tokens <= num_computed_tokens:
            return 0, False
        load.start_tokens = num_computed_tokens
        return load.end_tokens - num_computed_tokens, load.steps > 0

    def has_offer(self, request):
        load = self._offers.get(request.request_id)
        return load is not None and load.request is None

    def update_state_after_alloc(self, request, blocks, num_external_tokens):
        if num_external_tokens:
            load = self._offers[request.request_id]
            load.request, load.tables = request, blocks.get_block_ids()
            self.loads.append(load)

    def get_loaded_kv_cache_group_ids(self, request):
        return tuple(range(len(self._kv_cache_config.kv_cache_groups)))

    def build_connector_meta(self, scheduler_output):
        return base.KVConnectorMetadata()

    def request_finished_all_groups(self, request, block_ids):
        return False, None

    start_load_kv = wait_for_layer_load = save_kv_layer = wait_for_save = lambda *_, **__: None


def beside(transfer_config, index, name, role):
    """MultiConnector's config with the other child at that index, and vLLM's default policy."""
    names = "kv_connector", "kv_connector_module_path", "kv_role", "kv_connector_extra_config"
    children = [{one: getattr(transfer_config, one) for one in names} | {"kv_role": role}]
    other = name, __name__ if name in globals() else None, role, {}
    children.insert(index, dict(zip(names, other, strict=True)))
    extra = {"connectors": children}
    return KVTransferConfig("MultiConnector", kv_role=role, kv_connector_extra_config=extra)


class MaybeBesideOther(CheckedCore):
    """It also plays the other connector's workers, and MultiConnector's."""

    other_index = None
    other = None
    other_name, role = "OtherConnector", "kv_both"

    def __init__(self, config, cache, model, clock=None):
        if self.other_index is not None:
            config = copy.copy(config)
            config.kv_transfer_config = beside(
                config.kv_transfer_config, self.other_index, self.other_name, self.role
            )
        super().__init__(config, cache, model, clock)
        if self.other_index is not None:
            children = list(self.connector._connectors)
            self.other, self.connector = children.pop(self.other_index), children[0]
            self.connector.clock = self.clock

    def execute(self, scheduled):
        if isinstance(self.model, TagModel):
            self.model.zero_new_blocks(scheduled)
        if self.other is None:
            return super().execute(scheduled)
        both = scheduled.kv_connector_metadata
        scheduled.kv_connector_metadata = both.metadata[1 - self.other_index]
        # Before ours erases, as nothing orders the two.
        ended = self._run_other_loads(both.metadata[self.other_index])
        result = super().execute(scheduled)
        scheduled.kv_connector_metadata = both
        output = result.kv_connector_output = result.kv_connector_output or KVConnectorOutput()
        reports = [output.kv_connector_worker_meta]
        reports.insert(self.other_index, None)
        output.kv_connector_worker_meta = multi_connector.MultiKVConnectorWorkerMetadata(reports)
        output.finished_recving = (output.finished_recving or set()) | ended.finished_recving
        output.failed_recving = output.failed_recving | ended.failed_recving
        output.finished_sending = ended.finished_sending
        output.invalid_block_ids = ended.invalid_block_ids
        return result

    def _run_other_loads(self, metadata):
        ended = KVConnectorOutput(finished_recving=set())
        for load in list(self.other.loads):
            request_id, is_async = load.request.request_id, load.steps > 0
            if is_async and request_id not in self.model.loaded_weights:
                self.model.loaded_weights[request_id] = self.model.weights
            if load.steps > 1:
                load.steps -= 1
                continue
            self.other.loads.remove(load)
            if is_async:
                ended.finished_recving.add(request_id)
            if not load.fails:
                self.model.deliver(load.request, load.tables, load.start_tokens, load.end_tokens)
            elif is_async:
                ended.failed_recving.add(request_id)
                del self.model.loaded_weights[request_id]
            else:
                size = self.scheduler.block_size
                ended.invalid_block_ids.update(load.tables[0][load.start_tokens // size :])
                self.model.skip_next_run(request_id)
        return ended
