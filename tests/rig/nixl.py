"""A prefill and a decode engine with the real NixlConnector's scheduler side beside ours.

Its workers are played here: they copy whole blocks, by the lists that NIXL's schedulers exchange.
"""

import json

from vllm.v1.outputs import KVConnectorOutput

from tests.rig.engine import Engine


class NixlEngine(Engine):
    other_name = "NixlConnector"
    prefiller = None
    fails_loads = False

    def __init__(self, *arguments, role, **options):
        self.role = role
        self.responses, self.sent = {}, set()
        self.pulled_blocks = 0
        super().__init__(*arguments, **options)
        self.scheduler.kv_cache_config.hash_block_size = self.scheduler.hash_block_size

    def _deliver(self, scheduled, result):
        by_client = super()._deliver(scheduled, result)
        for output in (one for outputs in by_client.values() for one in outputs.outputs):
            self.responses[output.request_id] = output.kv_transfer_params

    def _run_other_loads(self, metadata):
        ended = KVConnectorOutput(finished_recving=set(), finished_sending=self.sent)
        self.sent = set()
        for request_id, load in metadata.reqs_to_recv.items():
            self.prefiller.sent.add(load.remote.request_id)
            if load.awaiting_kvs:
                ended.finished_recving.add(request_id)
                if self.fails_loads:
                    ended.failed_recving.add(request_id)
                else:
                    self._pull(load.remote.block_ids, load.local_block_ids)
        return ended

    def _pull(self, remote_tables, tables):
        for theirs, own in zip(self.prefiller.model.layers, self.model.layers, strict=True):
            group = own.manager.kv_cache_group_id
            targets = [block_id for block_id in tables[group] if block_id]
            sources = remote_tables[group][len(remote_tables[group]) - len(targets) :]
            own.cache[targets] = theirs.cache[sources]
            self.pulled_blocks += len(targets)


class Pair:
    """Sends requests as vLLM's example proxy does."""

    def __init__(self, start, settings=None, **options):
        self.prefill = start(settings, kind=NixlEngine, role="kv_producer", **options)
        self.decode = start(settings, kind=NixlEngine, role="kv_consumer", **options)
        self.decode.prefiller = self.prefill

    def hand_over(self, prompt, **params):
        """Returns the prefill request, and the parameters for the decode request."""
        params |= {"do_remote_decode": True, "do_remote_prefill": False}
        request = self.prefill.add(list(prompt), 1, sampling=with_params(params))
        self.prefill.run_until(request.is_finished)
        self.prefill.run_until(lambda: not self.prefill.status["saves_pending"])
        return request, json.loads(json.dumps(self.prefill.responses[request.request_id]))

    def reply(self, prompt, params, reply=4):
        request = self.decode.turn(list(prompt), reply, sampling=with_params(params))
        self.prefill.drain()
        return request

    def turn(self, prompt, reply=4, **params):
        """Returns the two requests."""
        first, params = self.hand_over(prompt, **params)
        return first, self.reply(prompt, params, reply)


def with_params(params):
    return {"extra_args": {"kv_transfer_params": params}}
