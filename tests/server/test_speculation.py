"""Speculation changes nothing but speed, on quantised weights too."""

from collections import Counter
from contextlib import ExitStack

import pytest
from harness import GREEDY, NO_THINKING, PARCEL, XING, Server, tool, user

QUESTION = user("Name ten rivers")


@pytest.fixture(scope="module", params=[[], ["--quantize", "q8_0"]], ids=["bf16", "q8_0"])
def servers(request):
    """Four servers: one without speculation, and three with draft depths fixed at 1, 2 and 3."""
    depths = [["--spec-draft-n-min", n, "--spec-draft-n-max", n] for n in "123"]
    with ExitStack() as stack:
        yield [
            stack.enter_context(Server("-m", XING, "-c", "4096", "-t", "1", *request.param, *flags))
            for flags in [["--spec-type", "none"], *depths]
        ]


def entries(choice):
    logprobs = choice.logprobs.to_dict()
    found = logprobs.get("reasoning_content", []) + logprobs["content"]
    assert found
    return found


def same_on_all(servers, **fields):
    replies = [server.chat(QUESTION, {"max_tokens": 200} | fields) for server in servers]
    assert [reply.timings.get("draft_n", 0) > 0 for reply in replies] == [False, True, True, True]
    for choice in (reply.choices[0] for reply in replies):
        for call in choice.message.tool_calls or []:
            call.id = ""
        assert choice == replies[0].choices[0]
    return replies[0].choices[0]


@pytest.mark.parametrize(
    "fields",
    [
        GREEDY,
        {"temperature": 0.9, "seed": 5},
        GREEDY | {"json_schema": PARCEL, "reasoning_budget_tokens": 20},
        {"seed": 5, "tools": [tool("ship", PARCEL)], "tool_choice": "required", **NO_THINKING},
    ],
)
def test_text_and_logprobs_are_the_same_at_every_depth(servers, fields):
    plain = same_on_all(servers, **fields)
    scored = same_on_all(servers, logprobs=True, top_logprobs=3, **fields)
    assert scored.message == plain.message
    assert all(len(e["top_logprobs"]) == 3 and e["logprob"] < 0 for e in entries(scored))


def test_a_banned_token_never_shows_and_drafts_go_on(servers):
    def tokens(**fields):
        choice = same_on_all(servers, logprobs=True, seed=5, ignore_eos=True, **fields)
        return [entry["id"] for entry in entries(choice)]

    ((commonest, _),) = Counter(tokens()).most_common(1)
    samplers = {"min_p": 0.1, "top_n_sigma": 1, "repeat_penalty": 1.2}
    assert commonest not in tokens(logit_bias=[[commonest, False]], **samplers)
