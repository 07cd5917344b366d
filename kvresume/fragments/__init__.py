"""Presets for model families: one TOML file each, beside this module."""

import fnmatch
import json
import tomllib
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, ConfigDict, Field, StringConstraints, ValidationError

FOLDER = Path(__file__).parent
Flags = dict[Annotated[str, StringConstraints(pattern=r"^[a-z][a-z0-9-]*$")], bool | int | str]
"""vLLM's flags without their dashes. False stands for the ``--no-`` form."""


class FragmentError(ValueError):
    pass


class Fragment(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True)

    family: str
    models: list[str] = Field(min_length=1)
    """Patterns for the last part of a model's name or path, in any case."""
    architectures: list[str] = Field(min_length=1)
    """As in a local model's config.json."""
    shares_architectures: bool = False
    """Models with other chat formats have them too, so a local model needs the name as well."""
    layout: str
    tested: Literal["real engine", "scheduler only"]
    tested_with: str
    flags: Flags = {}


def load_fragments(folder: Path = FOLDER) -> list[Fragment]:
    return [_load(file) for file in sorted(folder.glob("*.toml"))]


def fragment_for(model: str, fragments: Sequence[Fragment]) -> Fragment | None:
    """The longest pattern that matches wins. A local model must also have the architecture.

    It needs no matching name, unless other families share that architecture.
    """
    unnamed = None
    if (config := Path(model, "config.json")).is_file():
        try:
            own = set(json.loads(config.read_bytes()).get("architectures") or ())
        except (OSError, ValueError, AttributeError, TypeError) as error:
            raise FragmentError(f"{config} isn't a model's config: {error}") from None
        fragments = [one for one in fragments if own.intersection(one.architectures)]
        unnamed = next((one for one in fragments if not one.shares_architectures), None)
    name = Path(model).name.lower()
    by_pattern = {pattern.lower(): one for one in fragments for pattern in one.models}
    matches = [pattern for pattern in by_pattern if fnmatch.fnmatchcase(name, pattern)]
    return by_pattern[max(matches, key=len)] if matches else unnamed


def flag_words(flags: Flags) -> list[str]:
    words = []
    for name, value in flags.items():
        words += [f"--no-{name}"] if value is False else [f"--{name}"]
        words += [] if isinstance(value, bool) else [str(value)]
    return words


def support_table(fragments: Sequence[Fragment]) -> str:
    """In Markdown."""
    rows = [["Family", "Names", "Cache", "Tested", "Flags"], ["---"] * 5]
    for one in fragments:
        needs = [" ".join(flag_words({name: value})) for name, value in one.flags.items()]
        names, needed = (", ".join(f"`{x}`" for x in words) for words in (one.models, needs))
        tested = f"{one.tested.capitalize()}: {one.tested_with}"
        rows.append([one.family, names, one.layout, tested, needed or "None"])
    return "\n".join(f"| {' | '.join(row)} |" for row in rows)


def _load(file: Path) -> Fragment:
    try:
        return Fragment.model_validate(tomllib.loads(file.read_text(encoding="utf-8")))
    except ValidationError as error:
        problem = error.errors()[0]
        where = ".".join(map(str, problem["loc"]))
        raise FragmentError(f"{file.name}: {where}: {problem['msg']}") from None
    except tomllib.TOMLDecodeError as error:
        raise FragmentError(f"{file.name}: {error}") from None
