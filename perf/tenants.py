"""What tenants' shares cost clients that use very many salts."""

import argparse
import itertools
import os
import tempfile
import time
import uuid
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from unittest import mock

from kvresume.connectors.directory.redis.tree import RedisTree
from kvresume.connectors.directory.sqlite.tree import SqliteTree
from kvresume.settings.address import parse_address
from tests.rig.scripts import PAGE_BYTES, STEP_TOKENS, Checkpoint
from tests.rig.servers import Redis

MAX_TOKENS = 200_000
SAVE_PAGES = 4
SALTS = {
    "none": lambda conversation, session: None,
    "conversation": lambda conversation, session: f"c{conversation}",
    "session": lambda conversation, session: f"s{session}",
    "half": lambda conversation, session: f"s{session}" if session % 2 else None,
    "four": lambda conversation, session: f"t{session % 4}",
}
"""A session is a conversation with its sub-agents. In ``half``, every second one has no salt."""


def reuse(options):
    """Simulated: the same agents under each way to give out salts. ``none`` has no shares."""
    from kvresume.tools.simulator import compare
    from kvresume.tools.sizing import Arm, Plan, live_tokens
    from kvresume.tools.traces import shorter_than
    from kvresume.tools.traces.files import load_traces
    from kvresume.tools.traces.generator import generate

    found = load_traces(options.traces) if options.traces else generate(100, MAX_TOKENS, 0)
    traces = shorter_than(found, MAX_TOKENS)

    def salted(salt_of):
        conversations, sessions = {}, {}

        class Salted(compare.Agents):
            def salt_of(self, agent):
                root = agent
                while root.parent:
                    root = root.parent
                conversation = conversations.setdefault(agent, len(conversations))
                return salt_of(conversation, sessions.setdefault(root, len(sessions)))

        return mock.patch.object(compare, "Agents", Salted)

    for agents, name in itertools.product(options.agents, options.salts):
        plan = Plan(0, agents=agents, turns=options.turns, seed=options.seed)
        plan = replace(plan, host_tokens=int(live_tokens(traces, agents) / options.overflow))
        with salted(SALTS[name]):
            outcome = compare.simulate(plan, traces, Arm.KVRESUME, lambda: None)
        figures = f"reuse {outcome.reuse:.3f}, {outcome.turns_per_hour:,.0f} turns an hour"
        print(f"{agents} agents, salts: {name}: {figures} (simulated)", flush=True)


def cost(options):
    """The directory's CPU time for a save that evicts, in a full store."""
    capacity = options.checkpoints * SAVE_PAGES * PAGE_BYTES, STEP_TOKENS, time.monotonic
    few = [os.urandom(32) for _ in range(8)]
    choices = {
        "1 tenant": lambda: None,
        "8 tenants": itertools.cycle(few).__next__,
        "a salt for each save": lambda: os.urandom(32),
    }
    with tempfile.TemporaryDirectory() as folder, Redis(Path(folder)) as server:

        def server_seconds():
            used = server.client.info("cpu")
            return used["used_cpu_user"] + used["used_cpu_sys"]

        for name, next_salt in choices.items():
            address = parse_address(f"{server.url}?name={uuid.uuid4().hex}")
            for kind, tree, seconds in (
                ("SQLite", SqliteTree("owner", *capacity), time.thread_time),
                ("Redis", RedisTree(address, "owner", *capacity, may_create=True), server_seconds),
            ):
                with closing(tree):
                    for count in (options.checkpoints, options.saves):
                        saves = [Checkpoint(SAVE_PAGES, salt=next_salt()) for _ in range(count)]
                        started_at = seconds()
                        for one in saves:
                            one.save(tree)
                    spent_seconds = seconds() - started_at
                print(f"{kind}, {name}: {spent_seconds / count * 1e6:.0f} µs a save", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("item", choices=["reuse", "cost"])
    add("--traces", type=Path, help="default: made-up ones")
    add("--agents", type=int, nargs="+", default=[12, 48])
    add("--overflow", type=float, default=1.8, help="live KV over host memory")
    add("--salts", nargs="+", choices=SALTS, default=list(SALTS))
    add("--turns", type=int, default=600)
    add("--seed", type=int, default=0)
    add("--checkpoints", type=int, default=3000, help="in the store, for cost")
    add("--saves", type=int, default=500, help="to time")
    options = parser.parse_args()
    {"reuse": reuse, "cost": cost}[options.item](options)


if __name__ == "__main__":
    main()
