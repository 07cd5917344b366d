"""Identifies a model's weights and its LoRA adapters by digests of their files."""

import hashlib
import os
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path, PurePath

import platformdirs
from blake3 import blake3

from kvresume.bridge.keys import Adapter, digest
from kvresume.connectors.log import logger
from kvresume.settings import Settings

_PATTERNS = (
    *("*.safetensors", "*.bin", "*.pt", "*.pth", "*.gguf", "*.tensors"),
    *("*.index.json", "*quant*.json", "adapter_config.json", "*processor_config.json", "*.py"),
)
_DIGEST_BYTES = 32
_NUM_SAMPLES = 64
_SAMPLE_BYTES = 16384
SETTLE_NS = 2 * 10**9
"""File times are coarse: a file this fresh could change again and show the same ones."""

Signature = tuple[int, ...]


class UnknownWeightsError(Exception):
    """We can't tell which weights the engine loaded."""


def memo_folder(settings: Settings) -> Path:
    """Where the digests of files are remembered for later starts."""
    return (settings.folder or platformdirs.user_cache_path("kvresume")) / "digests"


def is_model_file(name: PurePath) -> bool:
    """By its name relative to the model's folder."""
    return any(map(name.match, _PATTERNS)) and not any(part.startswith(".") for part in name.parts)


def weight_files(path: Path) -> dict[str, Signature]:
    """The model's files by relative name, each with a signature that changes with the file."""
    if path.is_file():
        return {"": _signature(path)}
    files = {
        str(file.relative_to(path)): file
        for pattern in _PATTERNS
        for file in path.rglob(pattern)
        if file.is_file()
    }
    return {name: _signature(file) for name, file in files.items() if is_model_file(Path(name))}


class Weights:
    """Reads each file once. ``memo`` keeps the digests for later starts."""

    def __init__(self, memo: Path) -> None:
        self._memo = memo

    def identify(self, path: Path, unchanged_since_ns: int | None) -> bytes:
        """The files' digest. Raises if any changed after ``unchanged_since_ns``."""
        files = weight_files(path)
        if not any(not name.endswith((".json", ".py")) for name in files):
            raise UnknownWeightsError(f"found no weight files in {path}")
        with ThreadPoolExecutor(8) as pool:
            digests = list(pool.map(self._digest, (path / name for name in files), files.values()))
        changed = weight_files(path) != files
        if unchanged_since_ns is not None:
            links = [path, *path.parents, *(path / name for name in files)]
            times = [link.lstat().st_ctime_ns for link in links if link.is_symlink()]
            times += [signature[-1] for signature in files.values()]
            changed |= max(times) >= unchanged_since_ns
        if changed:
            raise UnknownWeightsError(f"the files in {path} changed after the engine started")
        return digest(dict(zip(files, digests, strict=True)))

    def _digest(self, file: Path, signature: Signature) -> bytes:
        entry = self._memo / digest(signature, _sample(file)).hex()
        with suppress(OSError):
            if len(known := entry.read_bytes()) == _DIGEST_BYTES:
                return known
        # An image's builder gives all its files one time, in whole seconds, whatever they hold.
        has_own_time = signature[-1] % 10**9 != 0
        text = "later starts will remember" if has_own_time else "its times are too coarse to trust"
        logger.info("reading %s to identify it; %s", file.name, text)
        settled = time.time_ns() - signature[-1] > SETTLE_NS
        with file.open("rb") as stream:
            content: bytes = hashlib.file_digest(stream, blake3).digest()  # type: ignore[type-var]
        if has_own_time and settled and _signature(file) == signature:
            with suppress(OSError):  # it only saves time
                for folder in (self._memo.parent, self._memo):
                    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
                entry.touch(mode=0o600)
                entry.write_bytes(content)
        return content


class Adapters:
    """vLLM names an adapter by its path, and may load it from there again at any time."""

    def __init__(self, weights: Weights | None, started_ns: int) -> None:
        """Without ``weights``, no adapter's checkpoints outlive this run."""
        self._weights = weights
        self._started_ns = started_ns
        self._run = os.urandom(16)
        self._seen: dict[str, tuple[dict[str, Signature], bytes | None]] = {}
        self._paths: dict[int, str | None] = {}

    def identify(self, adapter: Adapter) -> bytes | None:
        """The adapter's digest, or None once it is unknown which version the engine has."""
        # The engine keeps one adapter for each number, and swaps it under running requests.
        first_path = self._paths.setdefault(adapter.number, adapter.path)
        if adapter.reloaded or first_path != adapter.path:
            self._paths[adapter.number] = None
            return None
        path = Path(adapter.path).expanduser()
        files = weight_files(path)
        if adapter.path not in self._seen:
            content = None
            if self._weights:
                with suppress(UnknownWeightsError):
                    content = self._weights.identify(path, self._started_ns)
            self._seen[adapter.path] = (files, content)
        first_files, content = self._seen[adapter.path]
        if files != first_files:
            return None
        return content or digest(self._run, adapter.number, os.fsencode(adapter.path))


def _sample(file: Path) -> bytes:
    """A hash of parts of the file, since files on two file systems can share a signature."""
    hasher = blake3()
    with file.open("rb", buffering=0) as stream:
        size_bytes = os.fstat(stream.fileno()).st_size
        for start in range(0, size_bytes, max(size_bytes // _NUM_SAMPLES, _SAMPLE_BYTES)):
            hasher.update(os.pread(stream.fileno(), _SAMPLE_BYTES, start))
    return hasher.digest()


def _signature(file: Path) -> Signature:
    """It ends with the change time, which unlike the modification time can't be set back."""
    stat = file.stat()
    return (stat.st_ino, stat.st_size, stat.st_mtime_ns, stat.st_ctime_ns)
