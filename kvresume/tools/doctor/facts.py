"""What only vLLM can tell. A child process asks it, since a broken build can crash on import."""

import os
import signal
import subprocess
import sys
import tempfile
from dataclasses import dataclass, field
from enum import IntEnum, auto
from pathlib import Path

import msgspec

from kvresume.bridge.layout import Layout
from kvresume.connectors.yardstick import Yardstick
from kvresume.tools.launch import LOOPBACK, NO_REPORTING, START_SECONDS

PROBE = "kvresume.tools.doctor.probe"


@dataclass(frozen=True)
class Question:
    model: str | None
    flags: list[str]


@dataclass(frozen=True)
class ModelLayout:
    layout: Layout
    local_engines: int
    """Data-parallel ranks on this host."""
    max_tokens: int
    stage_ranks: int = 1
    pool_blocks: int = 0
    """An estimate, or 0 if there is none."""
    later_bytes: int = 0
    """The host memory that each rank will need for weights or a pool."""

    @property
    def host_ranks(self) -> int:
        """The ranks that divide one host's ``host_memory``."""
        return len(self.layout.host_of(0))

    def yardstick(self, *, is_lasting: bool) -> Yardstick:
        return Yardstick.of(self.layout, self.max_tokens, self.pool_blocks, is_lasting=is_lasting)


class Step(IntEnum):
    """What the probe tries, in order."""

    VLLM = auto()
    CONNECTOR = auto()
    LMCACHE = auto()
    DEVICE = auto()
    FLAGS = auto()
    MODEL = auto()
    LAYOUT = auto()
    DONE = auto()


@dataclass
class Facts:
    step: Step = Step.VLLM
    """The step that failed, or ``DONE``. What later steps would find is unknown."""
    failure: str | None = None
    device: str = ""
    missing: dict[str, list[str]] = field(default_factory=dict)
    has_own_admission: bool = False
    clash: str | None = None
    """Why this vLLM can't run kvresume beside the other connectors."""
    off_reason: str | None = None
    layout: ModelLayout | None = None


def ask_vllm(question: Question) -> Facts:
    with tempfile.TemporaryDirectory(prefix="kvresume-doctor-") as scratch:
        answer = Path(scratch, "facts.json")
        answer.write_bytes(msgspec.json.encode(Facts()))
        try:
            done = subprocess.run(
                [sys.executable, "-m", PROBE, str(answer)],
                input=msgspec.json.encode(question),
                env={**os.environ, **NO_REPORTING, **LOOPBACK},
                capture_output=True,
                timeout=START_SECONDS,
                check=False,
            )
            ending = _ending(done) if done.returncode else None
        except subprocess.TimeoutExpired:
            ending = f"no answer in {START_SECONDS:g} s"
        facts = msgspec.json.decode(answer.read_bytes(), type=Facts)
    facts.failure = facts.failure or ending
    return facts


def _ending(done: subprocess.CompletedProcess[bytes]) -> str:
    if done.returncode < 0:
        return f"the process was killed ({signal.strsignal(-done.returncode)})"
    lines = done.stderr.decode(errors="replace").strip().splitlines()
    return lines[-1] if lines else f"the process exited with status {done.returncode}"
