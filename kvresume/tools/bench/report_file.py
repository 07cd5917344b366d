"""The file of ``--report``. It holds its arms' data, so that a later run can add one."""

import itertools
import json
import os
import re
import shutil
from collections.abc import Sequence
from pathlib import Path

import msgspec

from kvresume.tools.bench.arms import Arm, Load, arm_of
from kvresume.tools.bench.driver import Api, Run
from kvresume.tools.bench.page import render

_START = b"<!doctype html><!-- kvresume bench report -->"
_DATA = re.compile(rb'<script type="application/json" id="arms">(.*?)</script>', re.DOTALL)


class ReportError(Exception):
    pass


def _shown(value: object) -> object:
    return "not set" if value is None else value


class ReportFile:
    """Refuses at once what it couldn't write later, so that no run is wasted."""

    def __init__(self, path: Path) -> None:
        self.path = Path(os.path.realpath(os.path.expanduser(path)))  # noqa: PTH111
        self.arms = self._read()
        if not (self.path.parent.is_dir() and os.access(self.path.parent, os.W_OK)):
            raise ReportError(f"{self.path.parent} isn't a folder that you can write to")

    def check(self, load: Load, api: Api) -> Api:
        """Returns the API that a further arm must use."""
        if not self.arms:
            return api
        first = self.arms[0]
        theirs = first.load.fields | {"api": first.api}
        ours = load.fields | {"api": first.api if api is Api.AUTO else api}
        differences = [
            f"{name} is {_shown(theirs[name])} there and {_shown(value)} here"
            for name, value in ours.items()
            if theirs.get(name, value) != value
        ]
        if differences:
            raise ReportError(
                f"the arms in {self.path} ran another workload: {', '.join(differences)}. "
                "Give the same options, or another file"
            )
        return first.api

    def add(self, name: str | None, load: Load, run: Run) -> str:
        """A named arm replaces one of its name. Returns what happened, for the user."""
        self.arms = self._read()  # the file may have changed during the run
        self.check(load, run.api)
        arms = {arm.name: arm for arm in self.arms}
        if name is None:
            numbered = (f"{run.model} ({number})" for number in itertools.count(2))
            name = next(one for one in itertools.chain([run.model], numbered) if one not in arms)
        verb = "Replaced" if name in arms else "Added"
        self.arms = list((arms | {name: arm_of(name, load, run)}).values())
        self._write(self.arms)
        return f"{verb} the arm {name!r} in {self.path}"

    def _read(self) -> list[Arm]:
        try:
            if not self.path.exists():
                return []
            if self.path.is_file():
                with self.path.open("rb") as file:
                    if file.read(len(_START)) == _START and (data := _DATA.search(file.read())):
                        return msgspec.convert(json.loads(data[1]), list[Arm])
        except OSError as error:
            raise ReportError(f"{self.path}: {error.strerror}") from None
        except (ValueError, msgspec.ValidationError) as error:
            raise ReportError(f"{self.path} is a damaged report, and stays: {error}") from None
        raise ReportError(f"{self.path} exists and isn't a report of kvresume bench, so it stays")

    def _write(self, arms: Sequence[Arm]) -> None:
        draft = self.path.with_name(f".kvresume-report-{os.getpid()}")
        try:
            draft.write_bytes(_START + render(arms).encode(errors="replace"))
            if self.path.exists():
                shutil.copymode(self.path, draft)
            draft.replace(self.path)
        except OSError as error:
            draft.unlink(missing_ok=True)
            raise ReportError(f"{self.path}: {error.strerror}") from None
