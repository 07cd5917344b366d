"""Reads trace files. docs/sizing.md describes them."""

import gzip
import json
import os
import zlib
from array import array
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kvresume.traces import Request, Trace, TraceError

MAX_FILE_BYTES = 2**29
MAX_TOKENS = 2**24
_Tokens = Annotated[int, msgspec.Meta(ge=0, le=MAX_TOKENS)]
_Id = Annotated[int, msgspec.Meta(ge=-(2**63), le=2**63 - 1)]


class _Entry(msgspec.Struct):
    type: Literal["n", "s", "subagent"] = "n"
    prompt_tokens: _Tokens | None = msgspec.field(default=None, name="in")
    reply_tokens: _Tokens | None = msgspec.field(default=None, name="out")
    hash_ids: list[_Id] | None = None
    think_time: Annotated[float, msgspec.Meta(ge=-(10**9), le=10**9)] | None = None
    requests: list["_Entry"] | None = None


class _File(msgspec.Struct):
    block_size: Annotated[int, msgspec.Meta(ge=1, le=MAX_TOKENS)]
    requests: list[_Entry]


def load_traces(folder: Path) -> list[Trace]:
    """Its ``*.json`` and ``*.json.gz``, in the order of their names."""
    folder = Path(os.path.expanduser(folder))  # noqa: PTH111  pathlib's raises for an unknown user
    try:
        files = sorted(folder.iterdir()) if folder.is_dir() else [folder]
    except OSError as error:
        raise TraceError(f"{folder}: {error.strerror}") from None
    traces = [
        _load(file)
        for file in files
        if file == folder
        or (file.name.lower().endswith((".json", ".json.gz")) and not file.name.startswith("."))
    ]
    if not traces:
        raise TraceError(f"{folder} has no .json or .json.gz file")
    return traces


def _load(file: Path) -> Trace:
    try:
        with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
            content = stream.read(MAX_FILE_BYTES + 1)
        if len(content) > MAX_FILE_BYTES:
            raise ValueError(f"it holds more than {MAX_FILE_BYTES // 2**20} MiB")
        parsed = msgspec.convert(json.loads(content), _File, strict=False)
        return _trace(parsed.block_size, parsed.requests, "$")
    except OSError as error:
        raise TraceError(f"{file}: {error.strerror or error}") from None
    except (ValueError, msgspec.ValidationError, EOFError, zlib.error, RecursionError) as error:
        raise TraceError(f"{file}: {error}") from None


def _trace(block_tokens: int, entries: list[_Entry] | None, path: str) -> Trace:
    requests, subagents = [], []
    for index, entry in enumerate(entries or ()):
        at = f"{path}.requests[{index}]"
        if entry.type == "subagent":
            if entry.requests:
                subagents.append(_trace(block_tokens, entry.requests, at))
            continue
        if not entry.prompt_tokens:
            raise ValueError(f"Expected a number of tokens above 0 - at `{at}.in`")
        if entry.reply_tokens is None:
            raise ValueError(f"Expected a number of tokens - at `{at}.out`")
        num_blocks = entry.prompt_tokens // block_tokens
        if entry.hash_ids is None or len(entry.hash_ids) < num_blocks:
            raise ValueError(f"Expected {num_blocks} ids, one a whole block - at `{at}.hash_ids`")
        block_ids, gap_seconds = array("q", entry.hash_ids[:num_blocks]), entry.think_time or 0
        reply_tokens = max(entry.reply_tokens, 1)  # an engine samples at least one
        requests.append(
            Request(entry.prompt_tokens, reply_tokens, block_ids, max(gap_seconds, 0), subagents)
        )
        subagents = []
    if not requests:
        raise ValueError(f"Expected at least one request - at `{path}.requests`")
    return Trace(block_tokens, requests)
