"""Conversations whose right answers the ``uncached`` fixture has."""

import pytest

from e2e.serving import cached, reply, restored, tokens

# The first turn of each is PROMPTS[name]. The second adds its reply and TOOL_OUTPUT.
PROMPTS = {
    "before an edge": tokens(244, seed=1),
    "on an edge": tokens(245, seed=2),
    "after an edge": tokens(246, seed=3),
    "damaged": tokens(500, seed=4),
    "restarted": tokens(500, seed=5),
    "branched": tokens(300, seed=6),
}
TOOL_OUTPUT = tokens(30, seed=0)
SCORED = tokens(200, seed=7)


def second_prompt(name, first_answer):
    return PROMPTS[name] + reply(first_answer) + TOOL_OUTPUT


def logprobs(answer):
    return answer["choices"][0]["logprobs"]["token_logprobs"]


def assert_resumes(server, name, uncached):
    answer = server.complete(second_prompt(name, uncached.first[name]), logprobs=1)
    assert cached(answer) == restored(answer) == len(PROMPTS[name]) + 11
    assert reply(answer) == reply(uncached.second[name])
    assert logprobs(answer) == pytest.approx(logprobs(uncached.second[name]), abs=1e-3)


def converse(take_turn):
    prompt, answers = tokens(500, seed=8), []
    for turn in range(8):
        answers.append(take_turn(turn, prompt))
        prompt = prompt + reply(answers[-1]) + tokens(101, seed=9 + turn)
    return answers
