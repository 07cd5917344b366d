"""What the tests need of the engine core, beyond what ``kvresume simulate`` does."""

from vllm.v1.core.sched.async_scheduler import AsyncScheduler
from vllm.v1.outputs import DraftTokenIds
from vllm.v1.request import RequestStatus

from kvresume.bridge.messages import Load
from kvresume.tools.simulator.core import Core
from tests.rig.pages import replay_tokens_of


class CheckedCore(Core):
    def __init__(self, *arguments):
        super().__init__(*arguments)
        self.restored = {}
        """What each finished request's response said was restored."""

    def abort(self, request):
        self.scheduler.finish_requests(request.request_id, RequestStatus.FINISHED_ABORTED)

    def execute(self, scheduled):
        jobs = scheduled.kv_connector_metadata.jobs if self.connector else []
        loads = [job for job in jobs if isinstance(job, Load)]
        parts = (
            part for load in loads for part in load.segments or () if self._is_read(load, part)
        )
        loading = {block_id for part in parts for block_id in part.block_ids}
        assert loading.isdisjoint(scheduled.new_block_ids_to_zero or ())
        return super().execute(scheduled)

    def _is_read(self, load, part):
        """A window that vLLM will replay is loaded as zeros, so vLLM may as well zero it."""
        if not replay_tokens_of(self.manager.coordinator.single_type_managers[part.group]):
            return True
        request = self.scheduler.requests[load.request_id]
        return part.group in self.connector.get_loaded_kv_cache_group_ids(request)

    def _deliver(self, scheduled, result):
        by_client = super()._deliver(scheduled, result)
        num_drafts = getattr(self.model, "num_drafts", 0)
        if num_drafts and not isinstance(self.scheduler, AsyncScheduler):
            ids = list(scheduled.num_scheduled_tokens)
            drafts = [[1] * num_drafts for _ in ids]  # the model decides their fate
            self.scheduler.update_draft_token_ids(DraftTokenIds(ids, drafts))
        for outputs in by_client.values():
            for output in outputs.outputs:
                if params := output.kv_transfer_params:
                    self.restored[output.request_id] = params["kvresume"]["restored_tokens"]
        return by_client
