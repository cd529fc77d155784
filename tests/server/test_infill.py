"""`/infill` and `suffix`, against the prompts of llama-server."""

import json

import pytest
from harness import FIXTURES, Actor, Server

EXPECTED = json.loads((FIXTURES / "infill/expected.json").read_text())
MODEL = FIXTURES / "llama-tiny/model-f16.gguf"
FLAGS = EXPECTED["servers"][0]["flags"]
GAP = {"input_prefix": "def f():\n", "input_suffix": "\n"}


@pytest.mark.parametrize("case", EXPECTED["servers"])
def test_the_prompt_is_that_of_llama_server(case):
    with Server("-m", MODEL, *case["flags"]) as server:
        for request, expected in zip(EXPECTED["requests"], case["prompts"], strict=True):
            asked = {"n_predict": 1, "n_probs": 1, "temperature": 0}
            fields = ["prompt", "tokens_evaluated", "completion_probabilities"]
            reply = server.post("/infill", **request, **asked, response_fields=fields)
            # The two servers spell the same tokens with different spaces after a control token.
            assert reply["prompt"].replace(" ", "") == expected["prompt"].replace(" ", "")
            assert reply["tokens_evaluated"] == expected["tokens_evaluated"]
            best = reply["completion_probabilities"][0]["top_logprobs"][0]
            assert best["logprob"] == pytest.approx(expected["logprob"], abs=0.005)


def test_a_suffix_puts_the_completion_between_the_two_texts():
    with Server("-m", MODEL, *FLAGS) as server:
        before, after = (server.post("/tokenize", content=text)["tokens"] for text in GAP.values())
        asked = {"max_tokens": 5, "temperature": 0, "logprobs": 0}
        filled = server.complete(GAP["input_prefix"], suffix=GAP["input_suffix"], **asked)
        bos = server.post("/tokenize", content="", add_special=True)["tokens"]
        assert filled.choices == server.complete([*bos, 3, *before, 4, *after, 5], **asked).choices


def test_the_request_of_an_editor_ends_where_its_block_does(tmp_path):
    editor = {"n_indent": 4, "t_max_predict_ms": 600_000, "t_max_prompt_ms": 500, "top_k": 40}
    editor |= {"samplers": ["top_k", "top_p", "infill"], "response_fields": ["content"]}
    with Actor(tmp_path, *FLAGS, model=MODEL) as actor:
        for _ in actor.each_cutting("a\n    b\n  c\n"):
            assert actor.post("/infill", **GAP, **editor)["content"].strip(" ") == "a\n    b\n"
        assert actor.post("/infill", **GAP, n_predict=0)["tokens_evaluated"] > 3
        error = actor.post("/infill", status=400, **GAP, input_extra=[{"filename": "a"}])["error"]
        assert error["param"].startswith("input_extra")


def test_a_model_without_the_tokens_says_so(xing):
    assert "infill" in xing.post("/infill", status=501, **GAP)["error"]["message"]
    error = xing.post("/v1/completions", status=400, prompt="a", suffix="b")["error"]
    assert "no tokens for infill" in error["message"]
