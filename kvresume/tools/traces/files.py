"""Reads trace files. docs/sizing.md describes them.

A container's limit kills a process without an error, so a file's memory is estimated first.
"""

import gzip
import json
import os
import resource
import zlib
from array import array
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated, Literal

import msgspec

from kvresume.connectors.host.limits import memory_limits
from kvresume.settings import size_text
from kvresume.tools.traces import Request, Trace, TraceError

MAX_FILE_BYTES = 2**29
MAX_TOKENS = 2**24
MAX_DEPTH = 32
"""How deep sub-agents may nest. A replay recurses through them."""
_PIECE_BYTES = 2**20
# The most that Python takes for what each of these characters starts, while a file is parsed and
# afterwards. A comma stands for a number, and a brace for a request.
_PEAK_BYTES = {b",": 64, b"{": 640, b"[": 128, b'"': 48}
_KEPT_BYTES = {b",": 8, b"{": 400}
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
    """Read a folder's ``*.json`` and ``*.json.gz``, in the order of their names."""
    folder = Path(os.path.expanduser(folder))  # noqa: PTH111  pathlib's raises for an unknown user
    try:
        files = sorted(folder.iterdir()) if folder.is_dir() else [folder]
    except OSError as error:
        raise TraceError(f"{folder}: {error.strerror}") from None
    files = [
        file
        for file in files
        if file == folder
        or (file.name.lower().endswith((".json", ".json.gz")) and not file.name.startswith("."))
    ]
    if not files:
        raise TraceError(f"{folder} has no .json or .json.gz file")
    spare_bytes = _spare_bytes()
    if len(files) > 1:  # one file may be a pipe, which can't be read twice
        _require_room(files, spare_bytes)
    return [_load(file, spare_bytes) for file in files]


def _require_room(files: list[Path], spare_bytes: int) -> None:
    """Counting is far quicker than parsing, so too many files are refused before any is parsed."""
    kept_bytes = 0
    for num_fitting, file in enumerate(files):
        with _naming(file):
            costs = [(_peak_bytes(p), _kept_bytes(p)) for p in _pieces(file, spare_bytes)]
        if kept_bytes + sum(peak for peak, _ in costs) > spare_bytes:
            raise TraceError(
                f"{file.parent}: its {len(files):,} files are too large together for the "
                f"{size_text(spare_bytes)} of memory to spare. The first {num_fitting:,} would fit"
            )
        kept_bytes += sum(kept for _, kept in costs)


def _load(file: Path, spare_bytes: int) -> Trace:
    with _naming(file):
        content = b"".join(_pieces(file, spare_bytes))
        parsed = msgspec.convert(json.loads(content), _File, strict=False)
        return _trace(parsed.block_size, parsed.requests, "$")


def _pieces(file: Path, spare_bytes: int) -> Iterator[bytes]:
    """The file's unpacked content. Raises as soon as that is too much to parse."""
    size_bytes = peak_bytes = 0
    with gzip.open(file) if file.suffix.lower() == ".gz" else file.open("rb") as stream:
        while piece := stream.read(_PIECE_BYTES):
            size_bytes, peak_bytes = size_bytes + len(piece), peak_bytes + _peak_bytes(piece)
            if size_bytes > MAX_FILE_BYTES:
                raise ValueError(f"it holds more than {MAX_FILE_BYTES // 2**20} MiB")
            if peak_bytes > spare_bytes:
                raise ValueError(
                    f"it is too large for the {size_text(spare_bytes)} of memory to spare, which "
                    f"its first {size_text(size_bytes)} would take. Use a shorter conversation"
                )
            yield piece


@contextmanager
def _naming(file: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise TraceError(f"{file}: {error.strerror or error}") from None
    except (ValueError, msgspec.ValidationError, EOFError, zlib.error, RecursionError) as error:
        raise TraceError(f"{file}: {error}") from None


def _trace(block_tokens: int, entries: list[_Entry] | None, path: str, depth: int = 0) -> Trace:
    if depth > MAX_DEPTH:
        raise ValueError(f"its sub-agents are nested more than {MAX_DEPTH} deep")
    requests, subagents = [], []
    for index, entry in enumerate(entries or ()):
        at = f"{path}.requests[{index}]"
        if entry.type == "subagent":
            if entry.requests:
                subagents.append(_trace(block_tokens, entry.requests, at, depth + 1))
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


def _peak_bytes(text: bytes) -> int:
    """Parsing has the text as bytes, and twice as strings of up to four bytes a character."""
    return 9 * len(text) + _priced(text, _PEAK_BYTES)


def _kept_bytes(text: bytes) -> int:
    return _priced(text, _KEPT_BYTES)


def _priced(text: bytes, prices: dict[bytes, int]) -> int:
    return sum(text.count(mark) * size_bytes for mark, size_bytes in prices.items())


def _spare_bytes() -> int:
    """Half of what this process can still take. The rest is for the run."""
    free = [limit.free_bytes for limit in memory_limits()]
    pages = Path("/proc/self/statm").read_text().split()
    for limit, used_pages in ((resource.RLIMIT_AS, pages[0]), (resource.RLIMIT_DATA, pages[5])):
        if (limit_bytes := resource.getrlimit(limit)[0]) != resource.RLIM_INFINITY:
            free.append(limit_bytes - int(used_pages) * resource.getpagesize())
    return max(min(free), 0) // 2
