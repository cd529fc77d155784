"""A trained model from the real hub (270 MB), against Transformers in f32."""

import json

import pytest
from harness import FIXTURES, Server

CASES = json.loads((FIXTURES / "smollm2-135m-greedy.json").read_text())


@pytest.mark.parametrize(("kernels", "cases"), [("auto", CASES), ("reference", CASES[:1])])
def test_greedy_tokens_equal_those_of_transformers(kernels, cases):
    with Server("-hf", "HuggingFaceTB/SmolLM2-135M-Instruct", "--cpu-kernels", kernels) as server:
        for case in cases:
            assert server.post("/tokenize", messages=case["messages"])["tokens"] == case["prompt"]
            reply = server.chat(case["messages"], temperature=0, max_tokens=64, logprobs=True)
            (choice,) = reply.choices
            assert [entry.id for entry in choice.logprobs.content] == case["tokens"]
            assert choice.message.content == case["text"]
