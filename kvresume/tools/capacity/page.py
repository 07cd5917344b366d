"""The answer as a table, and as an HTML page with a plot for each machine."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

import jinja2

from kvresume.tools.bench.page import COLORS, DASHES, HEIGHT, WIDTH, Plot, plot
from kvresume.tools.bench.report_file import ReportError
from kvresume.tools.capacity.search import Machine
from kvresume.tools.sizing import MAX_AGENTS, Arm

TEMPLATE = Path(__file__).with_name("page.html.j2")
TOP_LIMITS = 2
"""A plot ends at this many times the largest limit, so that an overloaded run can't flatten it."""
_START = b"<!doctype html><!-- kvresume simulate report -->"
_LABELS = {
    Arm.KVRESUME: "kvresume",
    Arm.LRU: "ideal LRU",
    Arm.VLLM_LRU: "vLLM's connector, LRU",
    Arm.VLLM_ARC: "vLLM's connector, ARC",
    Arm.VLLM_ALONE: "vLLM alone",
}


def table(machines: Sequence[Machine]) -> tuple[list[str], list[list[str]]]:
    """The headers and the rows. Each machine has a row for each limit."""
    first = machines[0].curves
    rows = []
    for limit_seconds in first[0].agents:
        for machine in machines:
            served = {curve.arm: _agents(curve.agents[limit_seconds]) for curve in machine.curves}
            figures = [served.get(curve.arm, "n/a") for curve in first]
            rows.append([f"{limit_seconds:g} s", f"{machine.name}: {_sizes(machine)}", *figures])
    return ["limit", "machine", *(_LABELS[curve.arm] for curve in first)], rows


def render(machines: Sequence[Machine], facts: Mapping[str, object]) -> str:
    limits = list(machines[0].curves[0].agents)
    headers, rows = table(machines)
    environment = jinja2.Environment(
        autoescape=True, undefined=jinja2.StrictUndefined, trim_blocks=True, lstrip_blocks=True
    )
    return environment.from_string(TEMPLATE.read_text(encoding="utf-8")).render(
        facts=facts,
        headers=headers,
        rows=rows,
        arms=[curve.arm for curve in machines[0].curves],
        labels=_LABELS,
        strokes={arm: (COLORS[i], DASHES[i % len(DASHES)]) for i, arm in enumerate(Arm)},
        figures=[(one, _sizes(one), _plot(one, machines, limits)) for one in machines],
        limits=limits,
        width=WIDTH,
        height=HEIGHT,
    )


class ReportFile:
    """Refuses at once what it couldn't write later, so that no run is wasted."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111
        self._check()

    def write(self, page: str) -> None:
        self._check()  # the file may have changed during the runs
        try:
            self.path.write_bytes(_START + page.encode(errors="replace"))
        except OSError as error:
            raise ReportError(f"{self.path}: {error.strerror}") from None

    def _check(self) -> None:
        path = self.path
        try:
            if not (path.parent.is_dir() and os.access(path.parent, os.W_OK)):
                raise ReportError(f"{path.parent} isn't a folder that you can write to")
            if not path.exists():
                return
            if path.is_file():
                with path.open("r+b") as file:
                    if file.read(len(_START)) == _START:
                        return
        except OSError as error:
            raise ReportError(f"{path}: {error.strerror}") from None
        raise ReportError(f"{path} exists and isn't a report of kvresume simulate, so it stays")


def _plot(machine: Machine, machines: Sequence[Machine], limits: Sequence[float]) -> Plot:
    """Its lines are the arms' and then the limits'. All machines get the same axes."""
    tried = [agents for one in machines for curve in one.curves for agents in curve.runs]
    top_seconds = TOP_LIMITS * max(limits)
    corners = [(min(tried), 0), (max(tried), top_seconds)]
    levels = [[(min(tried), limit_seconds)] for limit_seconds in limits]
    axes = plot(machine.name, "agents", [*levels, corners], by_turn=True)
    assert axes
    *placed_levels, ((left, bottom), (right, top)) = axes.lines

    def place(agents: int, seconds: float) -> tuple[float, float]:
        across = (agents - min(tried)) / (max(tried) - min(tried) or 1)
        down = bottom + (top - bottom) * seconds / top_seconds
        return round(left + (right - left) * across, 1), round(down, 1)

    lines = [[place(n, run.ttft_seconds.p90) for n, run in c.runs.items()] for c in machine.curves]
    return replace(axes, lines=[*lines, *placed_levels])


def _agents(count: int) -> str:
    return f"{count:,} or more" if count == MAX_AGENTS else str(count)


def _sizes(machine: Machine) -> str:
    disk = f"{_gib(machine.disk_bytes)} of disk" if machine.disk_bytes else "no disk"
    return f"{_gib(machine.host_memory_bytes)}, {disk}"


def _gib(size_bytes: int) -> str:
    return f"{round(size_bytes / 2**30, 2):,.15g} GiB"
