"""Which of its earlier checkpoints a conversation goes on claiming in a new turn.

A turn's first save ends the claims of all earlier turns, so these are renewed before it.
"""

from collections.abc import Iterator

from kvresume.bridge.conversations import Conversations
from kvresume.bridge.keys import Prompt
from kvresume.bridge.layout import Layout
from kvresume.bridge.messages import Retain
from kvresume.bridge.points import Role
from kvresume.bridge.request import Request
from kvresume.bridge.turns import RECENT_TURNS


def renewed_claims(
    request: Request, prompt: Prompt, conversations: Conversations, layout: Layout
) -> Iterator[Retain]:
    """For a request that has just been admitted. Its turn takes note of its points."""
    conversation, turn, resumed_tokens = request.conversation, request.turn, request.stored_tokens
    if not conversation.hints.stores:
        return
    for point in request.points:
        is_end = point.role in (Role.END, Role.EDGE)
        (turn.end_points if is_end else turn.start_points).add(point.num_tokens)
    if layout.is_coarse:
        turn.start_points.add(resumed_tokens)
    kept = conversation.turns.kept_points() | turn.start_points
    if ends := sorted(end for end in kept if 0 < end <= resumed_tokens):
        yield Retain(prompt, ends, conversation.claim, before_turn=0)
    if layout.is_coarse and resumed_tokens and conversation.turn and request.forecast.may_go_back:
        conversations.keep_spares(conversation)
        before_turn = conversation.turn - RECENT_TURNS + 1
        yield Retain(prompt, [resumed_tokens], conversation.spare_claim, before_turn)
