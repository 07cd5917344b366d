"""Checks the installed packages from their metadata, without importing them."""

import sys
from collections.abc import Iterator, Mapping, Sequence
from importlib.metadata import Distribution, distributions

from packaging.requirements import Requirement
from packaging.specifiers import SpecifierSet
from packaging.utils import canonicalize_name
from packaging.version import Version

from kvresume.doctor.finding import Finding, Level

CHECK = "versions"
OLDEST_VLLM, NEWEST_VLLM = (0, 32), (0, 35)
KNOWN_VLLM = "{}.{} to {}.{}".format(*OLDEST_VLLM, *NEWEST_VLLM)
CAPPED = ("opentelemetry-api", "opentelemetry-exporter-prometheus")
"""lmcache's caps that vLLM 0.34 and later are past. kvresume uses neither package."""
INSTALL_VLLM = (
    "Install vLLM in this environment. 0.32 and 0.33 resolve beside lmcache. "
    f"0.34 and 0.35 need overrides for its caps on {' and '.join(CAPPED)}."
)
Installed = Mapping[str, Distribution]


def check_versions(path: Sequence[str] | None = None) -> Iterator[Finding]:
    installed: dict[str, Distribution] = {}
    for one in distributions(path=list(path or sys.path)):
        if name := one.name:  # an interrupted install leaves a folder with none
            installed.setdefault(canonicalize_name(name), one)
    yield _lmcache_release(installed)
    vllm = next((one for name, one in installed.items() if _is_vllm(name, one)), None)
    if vllm is None:
        yield Finding(CHECK, Level.ERROR, "vLLM is not installed.", INSTALL_VLLM)
        return
    yield _vllm_release(vllm)
    if lmcache := installed.get("lmcache"):
        yield from _shared_requirements(vllm, lmcache, installed)


def _is_vllm(name: str, one: Distribution) -> bool:
    """Other builds have names of their own, but so do vLLM's plugins."""
    return name == "vllm" or (
        name.startswith("vllm") and "vllm/__init__.py" in map(str, one.files or ())
    )


def _requirements(one: Distribution) -> dict[str, SpecifierSet]:
    wanted: dict[str, SpecifierSet] = {}
    for need in map(Requirement, one.requires or ()):
        if need.marker is None or need.marker.evaluate({"extra": ""}):
            name = canonicalize_name(need.name)
            wanted[name] = wanted.get(name, SpecifierSet()) & need.specifier
    return wanted


def _is_met(name: str, wanted: SpecifierSet, installed: Installed) -> bool:
    return name in installed and wanted.contains(installed[name].version, prereleases=True)


def _found(name: str, installed: Installed) -> str:
    return f"{name} {installed[name].version}" if name in installed else f"no {name}"


def _lmcache_release(installed: Installed) -> Finding:
    if (ours := installed.get("kvresume")) is None:
        text = "kvresume runs from its source here, so its requirements are unchecked."
        return Finding(CHECK, Level.WARNING, text, "In the checkout: pip install .")
    wanted, found = _requirements(ours)["lmcache"], _found("lmcache", installed)
    if _is_met("lmcache", wanted, installed):
        return Finding(CHECK, Level.OK, f"kvresume {ours.version} with {found}.")
    text = f"kvresume {ours.version} needs lmcache{wanted}, and this environment has {found}."
    return Finding(CHECK, Level.ERROR, text, f"pip install 'lmcache{wanted}'")


def _vllm_release(vllm: Distribution) -> Finding:
    found = f"{vllm.name} {vllm.version}"
    if OLDEST_VLLM <= Version(vllm.version).release[:2] <= NEWEST_VLLM:
        return Finding(CHECK, Level.OK, f"{found}.")
    fix = "Use one of those, or run `kvresume verify` before this engine takes traffic."
    return Finding(
        CHECK, Level.WARNING, f"{found} is outside the known releases, {KNOWN_VLLM}.", fix
    )


def _shared_requirements(
    vllm: Distribution, lmcache: Distribution, installed: Installed
) -> Iterator[Finding]:
    """pip installs lmcache's caps over what an installed vLLM needs, with only a warning."""
    needs, pins = _requirements(vllm), _requirements(lmcache)
    conflicts = [
        name for name in pins if name in needs and (needs[name] & pins[name]).is_unsatisfiable()
    ]
    overridden = {*conflicts, *CAPPED} if set(conflicts) & set(CAPPED) else set(conflicts)
    for name in conflicts:
        text = (
            f"{vllm.name} {vllm.version} needs {name}{needs[name]}, which conflicts with "
            f"lmcache's {pins[name]}. This environment has {_found(name, installed)}"
        )
        if not _is_met(name, needs[name], installed):
            family = [n for n in needs if name in CAPPED and n.startswith("opentelemetry")]
            words = [f"'{n}{needs[n]}'" for n in family or [name]]
            words += [n for n in CAPPED if family and n not in family]
            fix = f"Let vLLM's requirement win: pip install --upgrade {' '.join(words)}"
            yield Finding(CHECK, Level.ERROR, f"{text}.", fix)
        elif name in CAPPED:
            yield Finding(CHECK, Level.OK, f"{text}, so the cap is overridden, as it should be.")
        else:
            fix = "Run `kvresume verify`, as lmcache is untested with that."
            yield Finding(CHECK, Level.WARNING, f"{text}.", fix)
    for name, wanted in pins.items():
        if name not in overridden and not _is_met(name, wanted, installed):
            text = f"lmcache needs {name}{wanted}. This environment has {_found(name, installed)}."
            both = wanted & needs.get(name, SpecifierSet())
            yield Finding(CHECK, Level.WARNING, text, f"pip install '{name}{both}'")
