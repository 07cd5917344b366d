"""Checks the setting of PyTorch's allocator, which vLLM may refuse beside any connector."""

import os
from collections.abc import Iterator

from kvresume.tools.doctor.setup import Finding, Level, Setup
from kvresume.tools.serve import is_flag_set

_VARIABLE, _EXPANDABLE = "PYTORCH_CUDA_ALLOC_CONF", "expandable_segments:True"
_CUMEM_FLAGS = "enable-cumem-allocator", "enable-sleep-mode"


def check_allocator(setup: Setup) -> Iterator[Finding]:
    has_cumem = any(is_flag_set(name, setup.flags) for name in _CUMEM_FLAGS)
    if _EXPANDABLE in os.environ.get(_VARIABLE, "") and not has_cumem:
        text = f"vLLM refuses every KV connector while {_VARIABLE} has {_EXPANDABLE}."
        fix = f"Take that out of {_VARIABLE}, or add --enable-cumem-allocator."
        yield Finding("settings", Level.ERROR, text, fix)
