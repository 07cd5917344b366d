"""What each layer may depend on."""

import ast
import importlib.util
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]
MODULES = {
    ".".join(file.relative_to(ROOT).with_suffix("").parts): file
    for file in sorted(ROOT.glob("kvresume/**/*.py"))
}
PURE = {
    *("array", "bisect", "collections", "dataclasses", "enum", "functools", "hashlib", "heapq"),
    *("itertools", "math", "re", "statistics", "struct", "typing", "zlib", "msgspec", "numpy"),
    *("cachetools", "operator"),
    "logging",  # for its levels
}
"""The modules that do no I/O and read no clock, as the bridge uses them."""
BY_NAME = {"__import__", "import_module", "resolve_name", "eval", "exec", "open", "print"}


def imports_of(source, package):
    """Every name that the source imports, wherever and however it does so."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Import):
            yield from (alias.name for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            yield from (f"{base}.{alias.name}" for alias in node.names)
        elif (name := getattr(node, "id", None) or getattr(node, "attr", None)) in BY_NAME:
            yield f"<{name}>"


def impure(source, package):
    names = imports_of(source, package)
    return [n for n in names if n.split(".")[0] not in PURE and not is_in(n, "kvresume.bridge")]


def is_in(name, package):
    return f"{name}.".startswith(f"{package}.")


def sources_in(package):
    found = [
        (name, file.read_text(), name.rpartition(".")[0])
        for name, file in MODULES.items()
        if is_in(name, package)
    ]
    assert found
    return found


def test_bridge_imports_nothing_that_does_io_or_reads_a_clock():
    found = {name: impure(*source) for name, *source in sources_in("kvresume.bridge")}
    assert {"kvresume.bridge.__init__", "kvresume.bridge.admission.decision"} <= found.keys()
    assert {name: imports for name, imports in found.items() if imports} == {}


@pytest.mark.parametrize(
    "source",
    [
        "import time",
        "import math, os.path as p",
        "from time import monotonic",
        "from kvresume import settings",
        "from kvresume.bridges import x",
        "from ..connectors import log",
        "from .. import settings",
        "def f():\n    import vllm",
        "if TYPE_CHECKING:\n    from torch import Tensor",
        "__import__('time')",
        "loader.import_module('time')",
        "open('file')",
    ],
)
def test_each_form_of_import_is_seen(source):
    assert impure(source, "kvresume.bridge")
    assert not impure("import math\nfrom . import keys\nfrom .keys import *", "kvresume.bridge")


def test_engine_runs_none_of_the_tools():
    sources = [*sources_in("kvresume.connectors"), *sources_in("kvresume.settings")]
    for name, *source in [*sources, *sources_in("kvresume.plugin")]:
        imports = imports_of(*source)
        assert not [n for n in imports if is_in(n, "kvresume.tools") or is_in(n, "kvresume.cli")], (
            name
        )


@pytest.mark.parametrize(
    ("module", "forbidden"),
    [
        ("bridge.core", "vllm lmcache torch asyncio sqlite3 socket"),
        ("plugin", "vllm lmcache torch numpy"),
        ("connectors.vllm.connector", "lmcache llvmlite"),
        ("connectors.pages.check", "vllm lmcache msgspec pydantic triton numba"),
        ("connectors.transfers.rank", "vllm lmcache pydantic redis"),
    ],
)
def test_layers_load_only_what_they_may(module, forbidden):
    code = f"import sys, kvresume.{module}; print(*sys.modules)"
    output = subprocess.check_output([sys.executable, "-c", code], text=True)
    assert set(output.split()).isdisjoint(forbidden.split())
