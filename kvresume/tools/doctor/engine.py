"""Checks the engine: its settings and flags, the APIs that we use, and the model's cache layout."""

from collections import Counter
from collections.abc import Iterator

from kvresume.releases import KNOWN_VLLM
from kvresume.settings import Settings, size_text
from kvresume.tools.doctor.facts import Step
from kvresume.tools.doctor.setup import Finding, Level, Setup

_FAILURES = {
    Step.VLLM: (
        "vLLM can't be imported",
        "Install a build of vLLM for this machine, after any fix to the versions above.",
    ),
    Step.CONNECTOR: (
        "The connector can't be imported",
        f"Use vLLM {KNOWN_VLLM}, and reinstall the package that the message names.",
    ),
    Step.LMCACHE: (
        "LMCache can't be imported",
        "Reinstall the package that the message names, after any fix to the versions above.",
    ),
    Step.DEVICE: (
        "The flags and the model are unchecked",
        "Check the driver with nvidia-smi, or install a build of vLLM for this machine.",
    ),
    Step.FLAGS: ("vLLM refuses the flags", "Correct the flag that the message names."),
    Step.MODEL: (
        "vLLM refuses the model with these flags",
        "Correct the model's name or path, or the flag that the message names.",
    ),
}


def check_settings(setup: Setup) -> Iterator[Finding]:
    faults = list(_setting_faults(setup))
    yield from faults or [Finding("settings", Level.OK, "The settings are valid.")]


def _setting_faults(setup: Setup) -> Iterator[Finding]:
    ours, whole = setup.connector_config, setup.transfer_config
    if (role := ours.get("kv_role")) != "kv_both" and (ours is whole or role is None):
        text = f"kv_role is {'missing' if role is None else repr(role)}."
        yield Finding("settings", Level.ERROR, text, 'Set "kv_role": "kv_both".')
    if misplaced := ", ".join(key for key in ours if key in Settings.model_fields):
        text = f"vLLM has no field {misplaced} in --kv-transfer-config."
        fix = f"Move {misplaced} into kv_connector_extra_config."
        yield Finding("settings", Level.ERROR, text, fix)
    if setup.settings.admission != "on":
        text = f"With admission {setup.settings.admission!r}, no room is reserved for restores."
        fix = "Leave admission out, unless you are comparing."
        yield Finding("settings", Level.WARNING, text, fix)


def check_engine(setup: Setup) -> Iterator[Finding]:
    facts = setup.facts
    if facts.step in _FAILURES:
        text, fix = _FAILURES[facts.step]
        yield Finding("engine", Level.ERROR, f"{text}: {facts.failure}", fix)
    elif facts.clash:
        text, fix = f"Checkpoints would be off: {facts.clash}.", "Upgrade vLLM."
        yield Finding("engine", Level.ERROR, text, fix)
    else:
        text = f"vLLM and LMCache import. vLLM runs on {facts.device}, and takes the flags."
        yield Finding("engine", Level.OK, text)


def check_admission(setup: Setup) -> Iterator[Finding]:
    facts = setup.facts
    if facts.step <= Step.CONNECTOR:
        return
    for feature, names in facts.missing.items():
        level = Level.ERROR if feature == "checkpoints" else Level.WARNING
        text = f"This vLLM has no {', '.join(names)}, so kvresume goes without {feature}."
        yield Finding("admission", level, text, f"Use vLLM {KNOWN_VLLM}.")
    if not facts.missing:
        source = "vLLM's admission API" if facts.has_own_admission else "kvresume's ledger"
        text = f"vLLM has every hook that kvresume uses. Room is reserved through {source}."
        yield Finding("admission", Level.OK, text)


def check_preset(setup: Setup) -> Iterator[Finding]:
    if fragment := setup.fragment:
        text = f"Its preset is {fragment.family}, tested: {fragment.tested}."
        yield Finding("model", Level.OK, text)
    elif setup.model:
        fix = "Run `kvresume verify` before it takes traffic."
        text = "No preset covers this model, so it is untested."
        yield Finding("model", Level.WARNING, text, fix)


def check_layout(setup: Setup) -> Iterator[Finding]:
    facts = setup.facts
    if facts.step is Step.LAYOUT:
        text = f"The cache layout is unchecked, as the model couldn't be built: {facts.failure}"
        fix = "Start the engine, and look at `enabled` and `off_reason` in /status."
        yield Finding("model", Level.WARNING, text, fix)
    elif facts.off_reason:
        fix = "Change the flag that causes it. If the model itself does, serve it without kvresume."
        yield Finding("model", Level.ERROR, f"Checkpoints would be off: {facts.off_reason}.", fix)
    elif facts.layout:
        layout = facts.layout.layout
        groups = Counter(
            f"{group.kind} ({group.block_tokens:,}-token blocks, {size_text(max(sizes))} pages)"
            for group, *sizes in zip(layout.groups, *layout.page_bytes, strict=True)
        )
        listed = ", ".join(f"{count} {group}" for group, count in groups.items())
        yield Finding("model", Level.OK, f"Its cache groups can be checkpointed: {listed}.")
        if layout.needs_edges:
            text = "Checkpoints end only at block edges in prompts, so replies are recomputed."
            fix = "To resume at any token, turn VLLM_BATCH_INVARIANT or a multi-layer drafter off."
            yield Finding("model", Level.WARNING, text, fix)
        elif not layout.is_exact:
            text = "Replies' checkpoints end only at block edges, so the rest is recomputed."
            fix = "To resume at any token, turn speculative decoding off."
            yield Finding("model", Level.WARNING, text, fix)
