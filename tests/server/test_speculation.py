"""Speculation changes nothing but speed, on quantised weights too."""

import json
import shutil
from collections import Counter
from contextlib import ExitStack

import gguf
import numpy as np
import pytest
from harness import FIXTURES, GREEDY, NO_THINKING, PARCEL, XING, Server, refusal, tool, user

QWEN = FIXTURES / "qwen2-tiny"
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


def padded(tmp_path, extra):
    """The Qwen2 fixture, with so many more rows of zeros in its embedding."""
    folder = shutil.copytree(QWEN, tmp_path / "draft", ignore=shutil.ignore_patterns("*.gguf"))
    config = json.loads((folder / "config.json").read_text())
    (folder / "config.json").write_text(json.dumps(config | {"vocab_size": 768 + extra}))
    data = (folder / "model.safetensors").read_bytes()
    start = 8 + int.from_bytes(data[:8], "little")
    header, body = json.loads(data[8:start]), data[start:]
    embedding = header["model.embed_tokens.weight"]
    end, more = embedding["data_offsets"][1], bytes(2 * extra * config["hidden_size"])
    for tensor in header.values():
        if "data_offsets" in tensor:
            tensor["data_offsets"] = [at + len(more) * (at >= end) for at in tensor["data_offsets"]]
    embedding["shape"][0] += extra
    text = json.dumps(header).encode()
    weights = len(text).to_bytes(8, "little") + text + body[:end] + more + body[end:]
    (folder / "model.safetensors").write_bytes(weights)
    return folder


def test_a_draft_model_may_differ_in_padding_and_changes_no_answer(tmp_path):
    def reply(model, *flags):
        with Server("-m", model, "-c", "512", *flags) as server:
            prompt = [*range(300, 600), 767 + 128 * (model != QWEN)]
            return server.complete(prompt, GREEDY, max_tokens=60, logprobs=1)

    wider, always = padded(tmp_path, 128), ["--spec-type", "draft-simple", "--draft-min", "3"]
    for model, draft in [(QWEN, wider), (wider, QWEN / "model-f16.gguf")]:
        plain, drafted = reply(model, "--spec-type", "none"), reply(model, "-md", draft, *always)
        assert drafted.choices == plain.choices and drafted.timings["draft_n_accepted"] > 15


def test_a_draft_model_with_another_vocabulary_is_refused_with_the_reason(tmp_path):
    line = refusal("-m", QWEN, "-md", padded(tmp_path, 129))
    assert f"cannot draft for {QWEN}: its vocabulary has 897 tokens, and not 768" in line
    file = shutil.copy(QWEN / "model-f16.gguf", tmp_path)
    tokens = gguf.GGUFReader(file, "r+").fields["tokenizer.ggml.tokens"]
    tokens.parts[tokens.data[700]][:] = np.uint8(ord("~"))
    assert 'its vocabulary differs: token 700 is "~' in refusal("-m", QWEN, "-md", file)
