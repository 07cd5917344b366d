"""Everything that a seed decides: the engine, the agents and the faults."""

import heapq
import random
import sqlite3
import zlib
from collections import Counter
from contextlib import closing
from dataclasses import dataclass, replace
from unittest import mock

from vllm.config import SchedulerConfig
from vllm.v1.request import RequestStatus

from kvresume.bridge.admission import decision
from kvresume.bridge.layout import blocks_for
from kvresume.connectors.vllm import groups, ledger
from kvresume.tools.simulator.engine import Setup, configure
from kvresume.tools.simulator.world import World
from tests.rig import layouts
from tests.rig.config import BLOCK
from tests.rig.other import OtherLoad
from tests.rig.talk import hinted
from tests.rig.updates import update_weights
from tests.simulation.checks import Checks
from tests.simulation.engine import CheckedEngine
from tests.simulation.violation import Violation

FAULTS = (
    *("aborts", "late replies", "lost replies", "directory errors", "slow copies"),
    *("evictions", "damage", "failed ranks", "resets", "logprobs", "preemptions"),
    *("weight updates", "other loads", "outages"),
)
HINTS = ({"save": False}, {"last_turn": True}, {"keep_seconds": 2})
LAYOUTS = layouts.ALL + layouts.REPLAYED + layouts.DRAFTED
SHARDED = (layouts.full, layouts.sparse, layouts.recurrent, layouts.exporting)
"""Those that run under decode context parallelism in some seeds."""
MAX_TOKENS = 256
END_OF_MESSAGE = 9
MAX_STEPS = 20_000
_FAILED_ASSERTIONS = {"wrong KV": "wrong page"}
_FAILED_ASSERTIONS |= {kind: kind for kind in ("foreign KV", "stale KV", "unwritten KV")}
_ENDS = (RequestStatus.FINISHED_LENGTH_CAPPED, RequestStatus.FINISHED_ABORTED)


@dataclass
class Result:
    seed: int
    violation: Violation | None
    counts: Counter
    """What happened, by name."""
    trace: int
    """A checksum of every step's decisions."""


def choose_setup(seed, chance, admission):
    layers = LAYOUTS[seed % len(LAYOUTS)]
    drafts = chance.choice([0, 0, 0, 2])
    setup = Setup(
        blocks=64,
        layers=layers,
        settings={
            "admission": admission,
            "max_wait": chance.choice([0.1, 0.5, 2, "auto"]),
            "make_way_after": (0.01, 0.1, 5)[seed // len(LAYOUTS) % 3],
            "lookup_timeout": chance.choice([0.5, 10]),
        },
        store_pages=chance.choice([24, 60, 200, 2000]),
        asynchronous=chance.random() < 0.5,
        ranks=chance.choice([1, 1, 2]),
        stages=1 if drafts else chance.choice([1, 1, 1, 2]),
        drafts=drafts,
        prefix_caching=layers in (*layouts.WITH_STATE, layouts.recurrent_dflash)
        or chance.random() < 0.9,
        max_tokens=MAX_TOKENS,
        scheduler={
            "max_num_batched_tokens": chance.choice([48, 96, 512]),
            "long_prefill_token_threshold": chance.choice([0, 0, 2 * BLOCK]),
            "max_num_seqs": chance.choice([2, 4, 32, 32]),
            "policy": chance.choice(["fcfs", "priority"]),
            "scheduler_reserve_full_isl": chance.random() < 0.8,
            "watermark": chance.choice([0, 0, 0, 0.05]),
        },
    )
    if layers in SHARDED and seed // len(LAYOUTS) % 4 == 3:
        setup = replace(setup, ranks=2, context_ranks=2)
    load_limit = chance.choice([None, None, None, 1, 2])
    newer = {  # each from the release that has it
        "max_num_inflight_kv_loads": load_limit,
        "max_async_kv_loads_per_step": (None, None, None, 1, 2)[seed % 5],
        "cache_aware_admission_window": 8 * (seed % 7 < 2 and setup.scheduler["policy"] == "fcfs"),
        "cache_aware_admission_threshold": 0.0,
    }
    setup.scheduler.update(
        {k: v for k, v in newer.items() if k in SchedulerConfig.__dataclass_fields__}
    )
    return replace(setup, blocks=int(_smallest_pool(setup) * chance.choice([1, 1, 1.2, 1.5, 2.5])))


def _smallest_pool(setup):
    """About the least that vLLM starts with: room for one request of the model's length."""
    config, cache, _ = configure(setup)
    return sum(
        min(blocks_for(MAX_TOKENS, group.block_tokens), group.max_blocks or MAX_TOKENS)
        for group in groups.groups_of(config, cache)
    )


class FaultyWorld(World):
    def __init__(self, chance, faults):
        super().__init__(batch_pages=4)
        self._chance = chance
        self._faults = faults

    def strikes(self, fault, probability):
        return fault in self._faults and self._chance.random() < probability

    def step_seconds(self, num_tokens):
        return 0.02 if num_tokens else self._chance.choice([0.002, 0.02, 0.2])

    def copy_seconds(self, num_pages):
        if self.strikes("slow copies", 0.03):
            return self._chance.choice([0.3, 2, 7])
        return self._chance.choice([0.0005, 0.002, 0.02])

    def directory_seconds(self):
        if self.strikes("late replies", 0.03):
            return self._chance.choice([0.1, 1, 12])
        return self._chance.choice([0.0002, 0.002])


class Scenario:
    def __init__(self, seed, admission="on"):
        self._seed = seed
        chance = random.Random(seed)
        self.setup = choose_setup(seed, chance, admission)
        tenants = random.Random(f"tenants {seed}")
        salts = tenants.choice([[None], [None], [None], [None, None, "a"], [None, "a", "b", "c"]])
        self._salts = tenants.choices(salts, k=8)
        if len(salts) > 1:
            self.setup.settings["tenant_size"] = tenants.choice(["off", "off", "40%"])
        # Each seed has only some faults, or the common ones would hide what the others do.
        share = chance.choice([0, 0.2, 0.6])
        self.faults = {fault for fault in FAULTS if chance.random() < share}
        # Replies are short here, and must often outgrow their allowance to be preempted.
        self._reply_tokens = chance.choice([0, 0, 8, ledger.REPLY_TOKENS])
        self._max_copies = chance.choice([1, decision.MAX_COPIES, decision.MAX_COPIES])
        self._chance = random.Random(chance.random())
        self._world = FaultyWorld(self._chance, self.faults)
        self._system_prompt = _tokens(chance, chance.choice([0, 0, 40, 70]))
        spread = chance.choice([0, 0.3, 2])
        self._arrivals = sorted(
            (chance.random() * spread, agent, random.Random(chance.random()), [], turns)
            for agent, turns in enumerate(chance.choices([1, 2, 2, 3], k=chance.randint(4, 8)))
        )
        # A chat template ends each prompt with these, and may drop them with the reply.
        self._template = random.Random(seed).choice([[], [], [1, 2], [1, 2, 3, 4, 5]])
        self._live = {}
        self._counts = Counter()

    def run(self):
        trace, violation = 0, None
        allowance = mock.patch.object(ledger, "REPLY_TOKENS", self._reply_tokens)
        copies = mock.patch.object(decision, "MAX_COPIES", self._max_copies)
        other_index = self._seed // len(LAYOUTS) % 2 if "other loads" in self.faults else None
        engine = CheckedEngine(self.setup, self._world, other_index=other_index)
        with allowance, copies, closing(engine):
            if engine.other:
                engine.other.claim = self._other_load
            self._engine, checks = engine, Checks(engine, self.faults)
            self._break_the_directory()
            for rank in engine.ranks:
                rank.fails = lambda: self._world.strikes("failed ranks", 0.05)
            try:
                for step in self._steps(checks):
                    trace = zlib.crc32(repr(step.num_scheduled_tokens).encode(), trace)
                checks.at_end()
            except Violation as error:
                violation = error
            except Exception as error:
                kinds = (kind for text, kind in _FAILED_ASSERTIONS.items() if text in str(error))
                violation = Violation(next(kinds, "crash"), error)
                violation.__cause__ = error
            status = engine.status
        self._counts += checks.noted + Counter({str(k): n for k, n in status["decisions"].items()})
        self._counts.update(restores=status["restores"], gave_way=status["saves"]["gave_way"])
        return Result(self._seed, violation, self._counts, trace)

    def _steps(self, checks):
        engine = self._engine
        for _ in range(MAX_STEPS):
            self._submit_due()
            if not engine.has_work:
                if engine.is_quiet and not self._arrivals:
                    return
                engine.pass_time(0.1)
                continue
            checks.before_step()
            step = engine.step()
            checks.after_step(step)
            yield step
            self._counts["steps"] += 1
            self._inject()
            self._answer_agents()
        raise Violation("livelock", f"{len(self._live)} requests are unfinished")

    def _submit_due(self):
        now = self._engine.clock.now
        while self._arrivals and self._arrivals[0][0] <= now:
            _, agent, chance, history, turns = heapq.heappop(self._arrivals)
            if chance.random() < 0.2:  # a retry, a branch or a rewritten reply
                history = history[: chance.randint(0, len(history))]
            reply = chance.choice([1, 3, 8, 20, 20, chance.randint(1, 70)])
            new_tokens = chance.randint(1, chance.choice([20, 20, 60, 200]))
            prompt = [*(history or self._system_prompt), END_OF_MESSAGE]
            prompt = (prompt + _tokens(chance, new_tokens))[: MAX_TOKENS - reply - 16]
            skips = chance.random() < 0.15 and "logprobs" in self.faults
            hints = chance.choice([*[{}] * 9, *HINTS])
            stops = {"stop_token_ids": [END_OF_MESSAGE]} if self._template else {}
            request = self._engine.submit(
                f"agent {agent} turn -{turns}",
                prompt + self._template,
                reply,
                sampling=hinted(hints) | stops | ({"prompt_logprobs": 1} if skips else {}),
                priority=chance.randrange(3),
                cache_salt=self._salts[agent],
                arrival_time=now + agent / 1e6,
            )
            self._live[request] = agent, chance, turns
            self._counts["requests"] += 1

    def _answer_agents(self):
        for request in [request for request in self._live if request.is_finished()]:
            if request.status not in _ENDS:
                raise Violation("failed request", request.status)
            agent, chance, turns = self._live.pop(request)
            if turns > 1:
                at = self._engine.clock.now + chance.choice([0, 0.05, 1])
                history = list(request.all_token_ids)
                if self._template and chance.random() < 0.7:
                    del history[request.num_prompt_tokens - len(self._template) :]
                heapq.heappush(self._arrivals, (at, agent, chance, history, turns - 1))

    def _inject(self):
        engine, chance, strikes = self._engine, self._chance, self._world.strikes
        if strikes("aborts", 0.04):
            self._abort_one()
        if strikes("damage", 0.03) and (objects := chance.choice(engine.ranks).objects):
            del objects[chance.choice(list(objects))]
        if strikes("evictions", 0.02):  # as another engine on the store might
            directory = engine.side.storage.service._directory
            query = "SELECT id FROM checkpoints WHERE writer IS NULL ORDER BY number"
            if rows := directory.tree._db.execute(query).fetchall():
                directory.drop(chance.choice(rows)[0])
        if strikes("preemptions", 0.03):
            self._preempt_one()
        if strikes("resets", 0.01):
            self._reset(running=chance.random() < 0.7, connector=chance.random() < 0.6)
        for load in engine.other.loads if engine.other else ():
            if strikes("other loads", 0.05):  # its client gives up
                engine.abort(load.request)
        if strikes("weight updates", 0.02):
            update_weights(engine, engine.model.weights + b" updated")
            self._counts["weight updates"] += 1
        if strikes("outages", 0.03):  # one of three shards, until the next change
            shard = chance.randrange(5)
            for rank in engine.ranks:
                rank.is_unreachable = lambda object_id: object_id[-1] % 3 == shard

    def _other_load(self, request):
        chance, layout = self._chance, self._engine.side._engine.layout
        if chance.random() < 0.5 or request.sampling_params.prompt_logprobs:
            return None
        end_tokens = chance.choice([request.num_tokens - 1, chance.randrange(request.num_tokens)])
        if not layout.is_exact or chance.random() < 0.3:
            end_tokens -= end_tokens % self._engine.scheduler.block_size
        steps = chance.choice([0 if layout.resumes_anywhere else 1, 1, 3, 20])
        self._counts["other loads"] += 1
        return OtherLoad(end_tokens, steps, fails=steps > 0 and chance.random() < 0.2)

    def _abort_one(self):
        """Each state is as likely as another, however briefly it lasts."""
        queued, by_state = self._engine.side.bridge.restores.queued, {}
        for request in self._live:
            if not request.is_finished():
                restore = queued.get(request.request_id)
                by_state.setdefault(restore.state if restore else "running", []).append(request)
        if by_state:
            state = self._chance.choice(list(by_state))
            self._engine.abort(self._chance.choice(by_state[state]))
            self._counts[f"aborted: {state}"] += 1

    def _preempt_one(self):
        scheduler = self._engine.scheduler
        if scheduler.running:
            victim = scheduler.running.pop(self._chance.randrange(len(scheduler.running)))
            scheduler._preempt_request(victim, 0.0)
            self._counts["forced preemptions"] += 1

    def _reset(self, *, running, connector):
        engine = self._engine
        engine.deliver(everything=True)
        try:
            done = engine.scheduler.reset_prefix_cache(running, connector)
        except RuntimeError as error:
            if "Failed to reset KV cache" not in str(error):  # another load holds blocks
                raise
            done = False
        self._counts["resets" if done else "refused resets"] += 1
        if done and connector:
            engine.model.weights += b" updated"

    def _break_the_directory(self):
        service, strikes = self._engine.side.storage.service, self._world.strikes
        reply = service._reply
        service._reply = lambda event: None if strikes("lost replies", 0.03) else reply(event)

        def failing(method):
            def call(*arguments):
                if strikes("directory errors", 0.05):
                    raise sqlite3.DatabaseError("injected")
                return method(*arguments)

            return call

        for name in ("lookup", "is_listed", "plan", "publish"):
            setattr(service._directory, name, failing(getattr(service._directory, name)))


def _tokens(chance, count):
    return chance.choices(range(10, 40000), k=count)
