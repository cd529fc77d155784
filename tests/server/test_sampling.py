"""Sampler fields mean what the protocol of their route says."""

import pytest
from harness import CHAT, GREEDY, ROOT, XING, Server, user


def text(server, path, prompt, **fields):
    reply = server.post(path, prompt=prompt, ignore_eos=True, **GREEDY, **fields)
    return reply["content"] if path == "/completion" else reply["choices"][0]["text"]


@pytest.fixture(scope="module")
def prompt(xing):
    """A prompt whose likeliest next token is among its own last tokens."""
    fields = {"n_predict": 300, "return_tokens": True, "ignore_eos": True, **GREEDY}
    tokens = [5, *xing.post("/completion", prompt=[5], **fields)["tokens"]]
    return tokens[: next(at for at in range(1, 300) if tokens[at] in tokens[max(at - 60, 0) : at])]


@pytest.mark.parametrize("penalty", ["frequency_penalty", "presence_penalty"])
def test_openais_penalties_leave_the_prompt_alone_unless_a_window_is_given(xing, prompt, penalty):
    def is_penalised(server, path, **window):
        first = text(server, path, prompt, max_tokens=1, **window, **{penalty: 100})
        return first != text(server, path, prompt, max_tokens=1)

    assert not is_penalised(xing, "/v1/completions")
    assert is_penalised(xing, "/v1/completions", repeat_last_n=64)
    assert is_penalised(xing, "/completion", repeat_last_n=-1)
    with Server("-m", XING, "--repeat-last-n", "64") as server:
        assert is_penalised(server, "/v1/completions")
    with Server("-m", XING, "--config", ROOT / "config/xing4_0.toml") as server:
        assert not is_penalised(server, "/v1/completions")


def test_openais_penalties_count_the_whole_output(xing):
    extra = GREEDY | {"ignore_eos": True}
    reply = xing.complete([5], extra, presence_penalty=100, max_tokens=200, logprobs=0)
    tokens = [token for token in reply.choices[0].logprobs.tokens if len(token) > 1]
    assert len(tokens) == len(set(tokens)) > 64


@pytest.mark.parametrize(
    "chance", [{"xtc_probability": 0.5, "xtc_threshold": 0.01}, {"dynatemp_range": 2}]
)
def test_temperature_0_gives_one_text_without_a_seed(xing, chance):
    body = {"messages": user("hi"), "max_tokens": 30, "temperature": 0, **chance}
    body["samplers"] = "edskypmxt"
    assert len({str(xing.post(CHAT, **body)["choices"]) for _ in range(6)}) == 1
