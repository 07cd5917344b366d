"""A model whose KV bytes are tags for their content, so that any wrong page is caught."""

import zlib
from collections import Counter, defaultdict
from pathlib import Path

from tests.rig.pages import replay_tokens_of

POISON = -7
"""For what a rejected draft leaves behind."""


class TagModel:
    def __init__(self, layers, manager, weights, num_drafts):
        self.layers = layers
        self._manager = manager
        self._replay_tokens = max(map(replay_tokens_of, manager.coordinator.single_type_managers))
        self.num_drafts = num_drafts
        self.accepted_drafts = self.rejected_drafts = 0
        self.starts = defaultdict(list)
        """Where each request began to compute, each time that it was admitted."""
        self._positions = {}
        self.weights = weights
        self.computed = Counter()
        """Tokens run, by request id."""
        self.noise = 0
        """Goes into bytes that are never checked, as rounding would."""
        self._tags = {}
        self._prompt_tokens = {}
        self.loaded_weights = {}
        """By request for which another connector loads: the weights of that KV."""
        self._run_weights = {}
        """A request that runs across an update keeps its tags, which are then stale to others."""
        self._skipped = set()

    def weights_used(self, request):
        run = request.request_id, request.num_preemptions
        return self._run_weights.get(run) or self.loaded_weights.get(run[0], self.weights)

    def tags(self, request, count):
        """One for each position. Each depends on everything up to there."""
        weights = self.weights_used(request)
        self._prompt_tokens[request.request_id] = request.num_prompt_tokens
        tags = self._tags.setdefault((request.request_id, weights), [])
        lora = request.lora_request
        adapter = lora and Path(lora.path, "adapter_model.safetensors").read_bytes()
        root = zlib.crc32(repr((weights, request.cache_salt, adapter)).encode())
        for position in range(len(tags), count):
            previous = tags[-1] if tags else root
            # Under asynchronous scheduling the model is a token ahead of the request.
            known = position < request.num_tokens
            content = [request.all_token_ids[position] if known else next_token(previous)]
            content += [
                item.identifier
                for item in request.mm_features
                if item.mm_position.offset == position
            ]
            if request.prompt_embeds is not None and position < len(request.prompt_embeds):
                content.append(request.prompt_embeds[position].tolist())
            tags.append(zlib.crc32(repr(content).encode(), previous) % 2**30)
        return tags[:count]

    def are_own(self, request, found):
        """Whether these tags are the request's, or those of its conversation's earlier turns."""
        self.tags(request, request.num_tokens)
        own = {POISON}.union(*(t for key, t in self._tags.items() if key[0] == request.request_id))
        return found <= own or found <= own.union(
            *(
                tags
                for (name, _), tags in self._tags.items()
                if own.intersection(tags[self._prompt_tokens[name] - 1 :][:1])
            )
        )

    def deliver(self, request, tables, start, end):
        """As another connector's load would. It leaves the rest of the last block as it is."""
        tags = self.tags(request, end)
        for layer in self.layers:
            first, table = layer.first_read(end), tables[layer.manager.kv_cache_group_id]
            if layer.kind != "CircularBuffer" and not layer.is_replayed:
                first = max(first - first % layer.manager.block_size, start)
            for run in layer.backed_runs(table, first, end):
                layer.write(table, tags, *run)

    def skip_next_run(self, request_id):
        """Its load has failed, so vLLM will discard what this step gives."""
        self._skipped.add(request_id)

    def zero_new_blocks(self, step):
        """vLLM's runner does this first, and so before any connector's load of this step."""
        for layer in self.layers:
            layer.zero(step.new_block_ids_to_zero or [])

    def prepare(self, step, requests):
        """What else vLLM's runner writes before it gives our connector the step."""
        for layer in self.layers:
            for copy in step.kv_cache_block_copies or ():
                layer.copy(copy.src_block_id, copy.dst_block_id)
        self._moved_states = {}
        for layer in (layer for layer in self.layers if layer.is_recurrent):
            for name, count in step.num_scheduled_tokens.items():
                request, size = requests[name], layer.manager.block_size
                end = request.num_computed_tokens
                if count < end and (end <= request.num_prompt_tokens or not self.num_drafts):
                    table = self._manager.get_block_ids(name)[layer.manager.kv_cache_group_id]
                    last, own = (end - count - 1) // size, table[(end - 1) // size]
                    layer.copy(table[last], own)
                    self._moved_states[layer, name] = [*table[:last], own]

    def step(self, step, requests):
        """Returns each scheduled request's sampled tokens."""
        # From vLLM 0.36, by group and request: a place in the step, and a block for its state.
        self._exports = getattr(step, "mamba_prefill_checkpoints", None) or {}
        drafts = step.scheduled_spec_decode_tokens
        return [
            self._run(requests[name], count, len(drafts.get(name, ())))
            for name, count in step.num_scheduled_tokens.items()
        ]

    def _run(self, request, count, num_drafts):
        """Check what the step reads, write what it computes, and return the sampled tokens."""
        request_id, run = request.request_id, (request.request_id, request.num_preemptions)
        if request_id in self._skipped:
            self._skipped.remove(request_id)
            return [0] * (request.num_computed_tokens >= request.num_tokens)
        is_first = run not in self._positions
        # An asynchronous scheduler hasn't yet heard which of the last drafts were rejected.
        start = self._positions.get(run, request.num_computed_tokens - count)
        if is_first:
            self.starts[request_id].append(start)
            self._run_weights[run] = self.loaded_weights.pop(request_id, self.weights)
        end = start + count
        # The drafts that pad a request's first step are never accepted.
        accepted = 0 if is_first else zlib.crc32(bytes(start)) % (num_drafts + 1)
        self._positions[run] = kept = end - num_drafts + accepted
        self.computed[request_id] += kept - start
        self.accepted_drafts += accepted
        self.rejected_drafts += num_drafts - accepted
        tags = self.tags(request, kept) + [POISON] * (end - kept)
        tables = self._manager.get_block_ids(request_id)
        has_recurrent = any(layer.is_recurrent for layer in self.layers)
        if has_recurrent and count > 1 + self.num_drafts:
            assert start % self.layers[0].pool_tokens == 0, "GLM would pool the wrong rows"
        drafting = self.num_drafts and (num_drafts or start >= request.num_prompt_tokens)
        for layer in self.layers:
            table = tables[layer.manager.kv_cache_group_id]
            if layer.is_recurrent and drafting and not is_first:
                self._draft_state(layer, table, tags, range(start, kept), end)
                continue
            read = self._moved_states.get((layer, request_id), table)
            first, written = layer.step_rows(
                request, table, start, end, self._replay_tokens, is_first=is_first
            )
            is_right = layer.check(read, tags, first, start)
            assert is_right, f"{request_id} read wrong KV in {layer.name}"
            for rows in written:
                layer.write(table, tags, *rows, self.noise)
            if exported := getattr(layer.manager, "_checkpoints", {}).get(request_id):
                layer.write_state(table[exported[1]], tags[exported[0] - 1])
            if exported := self._exports.get(layer.manager.kv_cache_group_id, {}).get(request_id):
                layer.write_state(exported[1], tags[start + exported[0] - 1])
        if kept < request.num_tokens:
            return []
        return [next_token(tag) for tag in tags[kept - 1 - accepted : kept]]

    @staticmethod
    def _draft_state(layer, table, tags, kept, end):
        """Only the runner knows where the live state is. It does put an edge's in its place."""
        size = layer.manager.block_size
        layer.write_state(table[(end - 1) // size], POISON)
        for position in kept:
            if (position + 1) % size == 0 and table[position // size]:
                layer.write_state(table[position // size], tags[position])


def next_token(tag):
    return 10 + tag % 40000
