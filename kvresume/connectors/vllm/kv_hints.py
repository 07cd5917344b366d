"""Reads vLLM's ``kv_hints`` into our hints, by the rules of its ``v1/kv_offload/cpu/hints.py``.

Every release that we support carries them, though vLLM itself acts on them only in later ones.
"""

import math
from dataclasses import replace
from typing import Any

import msgspec

from kvresume.bridge.hints import MAX_KEEP_SECONDS, Hints, parse_hints
from kvresume.connectors.vllm.protocols import Request

_PROTOCOL_VERSION, _ACTION_MAJOR_VERSION = "0.1", "1"
_KINDS = "cpu.retain", "cpu.release", "cpu.invalidate"
_DEFAULT_TTL_SECONDS = 300
_MAX_LEASE_CHARACTERS = 256
MAX_ACTIONS = 64


class _Action(msgspec.Struct):
    action_id: str
    action_type: str
    action_version: str
    payload: dict[str, Any]


class _Envelope(msgspec.Struct):
    protocol_version: str
    actions: list[_Action]


def hints_of(request: Request) -> tuple[Hints, int]:
    """Return the request's hints of both kinds, and how many were ignored."""
    hints, num_ignored = parse_hints(request.kv_transfer_params)
    if request.kv_hints is None:
        return hints, num_ignored
    try:  # nothing checks an envelope's types on its way to an engine in the caller's process
        envelope = msgspec.convert(request.kv_hints, _Envelope, from_attributes=True)
    except msgspec.ValidationError:
        return hints, num_ignored + 1
    # Other actions are addressed to other connectors.
    actions = [one for one in envelope.actions if one.action_type.startswith("cpu.")]
    usable: dict[str, _Action] = {}
    if envelope.protocol_version == _PROTOCOL_VERSION:
        for action in actions[:MAX_ACTIONS]:
            major_version = action.action_version.partition(".")[0]
            if action.action_type in _KINDS and major_version == _ACTION_MAJOR_VERSION:
                usable.setdefault(action.action_id, action)
    num_ignored += len(actions)
    for action in usable.values():
        if applied := _apply(hints, action, request.session_id):
            hints, num_ignored = applied, num_ignored - 1
    return hints, num_ignored


def _apply(hints: Hints, action: _Action, session_id: str | None) -> Hints | None:
    """Returns None if the action is invalid."""
    kind, payload = action.action_type, action.payload
    if kind == "cpu.invalidate" and "scope" in payload:
        is_valid = payload["scope"] == "request" and "lease_id" not in payload
        return replace(hints, save=False) if is_valid else None
    if (lease := payload.get("lease_id")) is None and kind != "cpu.invalidate":
        lease = session_id
    if not (isinstance(lease, str) and 0 < len(lease) <= _MAX_LEASE_CHARACTERS):
        return None
    others = {name: seconds for name, seconds in hints.retain.items() if name != lease}
    if kind == "cpu.release":
        return replace(hints, retain=others, release=hints.release | {lease})
    if kind == "cpu.invalidate":
        return replace(hints, retain=others, invalidate=hints.invalidate | {lease})
    if (seconds := payload.get("ttl_s")) is None:
        seconds = _DEFAULT_TTL_SECONDS
    if type(seconds) not in (int, float) or not 0 < seconds < math.inf:
        return None
    seconds = max(min(seconds, MAX_KEEP_SECONDS), hints.retain.get(lease, 0))
    return replace(hints, retain=others | {lease: seconds})
