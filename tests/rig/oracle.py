"""Judges explanations against a story, and uses nothing of kvresume to do so.

A token was lost for lack of room if the same story restores it from an ample store, and if the
engine had asked to store a checkpoint with it. An engine that has evicted can choose other places
for its checkpoints, so where only one of the two holds, the token may count either way.
"""

import itertools
import operator
import re
from collections import Counter
from dataclasses import dataclass, field

from tests.rig.chat import ASSISTANT
from tests.rig.config import BLOCK
from tests.rig.stories import Act

NEW = "new"
REWRITES = {"history_rewritten", "reply_rewritten"}
BLAMES = {"history_rewritten", "other_namespace"}
"""The reasons whose advice is for the client."""
_CHANGES_HISTORY = {Act.EDIT_EARLIER, Act.TIMESTAMP, Act.DROP_TURNS, Act.COMPACT}
_SMALL_EDIT_TOKENS = 8
"""The manual counts a change of up to this many tokens with the old text around it."""


@dataclass
class Verdict:
    turns: int = 0
    wrong_turns: int = 0
    tokens: int = 0
    """Those that the model computed."""
    wrong_tokens: int = 0
    undecided_tokens: int = 0
    """Old text after an edit that no reply follows. It counts as new, as a stranger's would."""
    wrong_blames: int = 0
    false_statements: int = 0
    labels: Counter = field(default_factory=Counter)
    faults: list = field(default_factory=list, repr=False)


def _common(one, other):
    return len(list(itertools.takewhile(bool, map(operator.eq, one, other))))


def _ancestors(turn):
    while turn := turn.parent:
        yield turn


def _rewrite(turn):
    """Who changed the text that the parent had computed, by the story's own messages."""
    parent = turn.parent
    if not parent or _common(parent.computed, turn.prompt) == len(parent.computed):
        return set()
    if turn.act in _CHANGES_HISTORY:
        # The template may have dropped some reasoning before the client's change.
        kept = _common(parent.messages, turn.messages)
        has_reply = any(one.role == ASSISTANT for one in turn.messages[:kept])
        first = _first_lost_origin(turn)
        dropped = {origin for one in turn.messages[:kept] for _, origin in one.reasoning}
        is_template = has_reply and (first in dropped or _drops_markup_first(turn, kept))
        return {"reply_rewritten" if is_template else "history_rewritten"}
    return set() if turn.act in (Act.RETRY, Act.EDIT_LAST, Act.SUMMARISE) else {"reply_rewritten"}


def _first_lost_origin(turn):
    common = _common(turn.parent.computed, turn.prompt)
    return next(filter(None, turn.parent.origins[common:]), None)


def _drops_markup_first(turn, kept):
    """As when the template drops an emptied block of reasoning."""
    contents = {origin for one in turn.messages[:kept] for _, origin in one.content}
    return _first_lost_origin(turn) in contents


def _true_labels(turn, earlier, cached, resumable, unsaved_reply_tokens):
    """For each token that the model computed, the labels that are true of it.

    ``resumable`` has two measures of what the turn would have found had nothing been lost.
    """
    prompt, parent = turn.prompt, turn.parent
    same = max(
        (_common(one.computed, prompt) for one in earlier if one.salt == turn.salt), default=0
    )
    own = _common(parent.computed, prompt) if parent else 0
    # A fork has computed a few more of the template's tokens than the parent.
    resalted = [one for one in _relatives(turn, earlier) if one.salt != turn.salt]
    other_salt_tokens = max((_common(one.computed, prompt) for one in resalted), default=0)
    rewrite = _rewrite(turn)
    old = set(parent.origins[: len(parent.computed)]) - {None} if parent else set()
    moved = [at for at in range(own, len(prompt)) if turn.origins[at] in old]
    for at in range(cached, len(prompt)):
        labels, origin = set(), turn.origins[at]
        if at == len(prompt) - 1:
            labels = {NEW}
        elif at < min(resumable):
            labels = {"evicted"}
        elif at < own and parent.salt != turn.salt and at >= same:
            labels = {"other_namespace"}
        elif at < max(own, same):
            labels = {"no_checkpoint_there", *rewrite}
            if at < own and parent.salt != turn.salt:
                labels.add("other_namespace")
            if at >= same - same % BLOCK and (at >= own or not _shares_a_turn(turn)):
                labels.add(NEW)  # part of a page that no turn of its own ended in
        elif rewrite and origin in old:
            labels = rewrite
        elif rewrite and moved and (origin is None or _is_small_edit(turn, at, own, moved)):
            labels = {NEW, *rewrite}
        else:
            labels = {NEW}
        if own <= at < other_salt_tokens:
            labels = {"other_namespace", *labels}
        if min(resumable) <= at < unsaved_reply_tokens:
            labels = {"reply not stored", *labels}
        if at < max(resumable):
            labels = {"evicted", *labels}
        yield at, labels, origin in old


def _shares_a_turn(turn):
    return turn.act is Act.RETRY or any(one.role == ASSISTANT for one in turn.messages[:-1])


def _is_small_edit(turn, at, own, moved):
    before = max((place + 1 for place in moved if place < at), default=own)
    after = min((place for place in moved if place > at), default=len(turn.prompt))
    return sum(map(bool, turn.origins[before:after])) <= _SMALL_EDIT_TOKENS


def _label(span):
    reason, cause = span["reason"], span["detail"].removeprefix("not stored: ")
    if reason == "evicted_from_gpu" and cause == "earlier replies weren't sent back":
        return "reply not stored"
    lacked_room = reason == "evicted_from_gpu" and cause in ("outranked", "store_full")
    return "evicted" if lacked_room or reason == "evicted_from_host" else reason


def _false_statements(turn, record, earlier):
    """Each request that is named must be what the explanation says that it is."""
    by_id, compared = {one.id: one for one in earlier}, record["compared_with"]
    named = by_id.get(compared["request_id"])
    if (named is None) != (compared["relation"] == "unknown"):
        yield "it names no earlier request, and doesn't say so"
    if named and named.salt != turn.salt and named.agent.family != turn.agent.family:
        yield "it names another tenant's request"
    if turn.parent and _shares_a_turn(turn) and turn.session_id:
        if named is None or named.agent.family != turn.agent.family:
            yield "it isn't compared with its own conversation"
        elif "/" not in turn.session_id and named.session_id != turn.session_id:
            yield "it is compared with a fork, and not with its own turn"
    for at in re.findall(r"(?:token|first) (\d+)", compared["text"]):
        if int(at) != _common(named.computed, turn.prompt):
            yield f"it doesn't differ from {named.id} at token {at}"
    for span in record["recomputed"]:
        source = by_id.get(span["compared_with"])
        common = _common(source.computed, turn.prompt) if source else -1
        if span["reason"] in REWRITES:
            if source not in _relatives(turn, earlier) or span["detail"] != f"at token {common}":
                yield f"{span} isn't where it leaves its own history"
        elif common < span["end"]:
            yield f"{span} names a request that hadn't computed those tokens"


def _relatives(turn, earlier):
    """The turns that have a reply in common with it."""
    ancestors = set(_ancestors(turn))
    return [one for one in earlier if ancestors.intersection([one, *_ancestors(one)])]


def _asked_to_store(turn, earlier, results, kind):
    best_tokens = 0
    for one, result in zip(earlier, results, strict=False):
        for tokens in result.checkpoints if one.salt == turn.salt else ():
            common = _common(tokens, turn.prompt)
            whole_tokens = common - common % BLOCK
            if common == len(tokens) and (kind != "recurrent" or common < len(turn.prompt)):
                best_tokens = max(best_tokens, common)
            elif kind == "full" or (kind == "window" and len(tokens) - whole_tokens < 2 * BLOCK):
                best_tokens = max(best_tokens, whole_tokens)
    return best_tokens


def _unsaved_reply_tokens(turn, earlier, results):
    """How far the prompt follows a reply that the engine never asked to store."""
    ends = [0]
    for one, result in zip(earlier, results, strict=False):
        common = _common(one.computed, turn.prompt) * (one.salt == turn.salt)
        if common > len(one.prompt) >= max(map(len, result.checkpoints), default=0):
            ends.append(common)
    return max(ends)


def judge(turns, results, ample_results, verdict, kind, name=""):
    """``kind`` is the model's: full, window or recurrent."""
    for index, (turn, (record, cached, _)) in enumerate(zip(turns, results, strict=True)):
        earlier, spans = turns[:index], record["recomputed"]
        asked_tokens = _asked_to_store(turn, earlier, results, kind)
        unsaved_tokens = _unsaved_reply_tokens(turn, earlier, results)
        resumable = asked_tokens, ample_results[index].cached_tokens
        said = {at: _label(span) for span in spans for at in range(span["start"], span["end"])}
        faults = list(_false_statements(turn, record, earlier))
        if len(said) + record["tokens"]["new"] != len(turn.prompt) - cached:
            faults.append("its tokens don't add up to those that the model computed")
        verdict.false_statements += len(faults)
        wrong, undecided_tokens = [], 0
        for at, labels, is_old in _true_labels(turn, earlier, cached, resumable, unsaved_tokens):
            label = said.get(at, NEW)
            if label not in labels:
                wrong.append((label, sorted(labels)))
            undecided_tokens += is_old and label == NEW and NEW in labels
            verdict.labels[str(label)] += 1
            verdict.tokens += 1
        for (label, labels), group in itertools.groupby(wrong):
            faults.append(f"{len(list(group))} tokens are {label}, and not {labels}")
        says_so = re.search("can't tell|count as new", record["compared_with"]["text"])
        if undecided_tokens > BLOCK and not says_so:
            faults.append("it counts old text as new, and doesn't say that it may be wrong")
        verdict.undecided_tokens += undecided_tokens
        verdict.turns += 1
        verdict.wrong_turns += bool(faults)
        verdict.wrong_tokens += len(wrong)
        verdict.wrong_blames += any(label in BLAMES for label, _ in wrong)
        verdict.faults += [f"{name} {turn.id}, {turn.act}: {fault}" for fault in faults]
