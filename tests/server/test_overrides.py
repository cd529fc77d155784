"""A model's settings as they reach a request, and the flags that take their place."""

import json

import gguf
import pytest
from harness import FIXTURES, GGUFS, GREEDY, XING, Actor, Server, refusal, user, wait_until
from test_templates import LLAMA, copy

TRUNK = GGUFS / "trunk-bf16.gguf"
DEEPSEEK = FIXTURES / "deepseek3-tiny"


def behaviour(model, *flags, env=None):
    """The trained context, and the log-probabilities after a prompt."""
    with Server("-m", model, "-c", "256", *flags, env=env) as server:
        reply = server.post("/completion", prompt=list(range(20, 90)), n_predict=1, n_probs=5)
        best = reply["completion_probabilities"][0]["top_logprobs"]
        context = server.get("/v1/models")["data"][0]["meta"]["n_ctx_train"]
        return context, [entry["logprob"] for entry in best]


def rewritten(source, target, without="", **lists):
    """A GGUF with one key left out, and with more lists under `tokenizer.ggml`."""
    reader = gguf.GGUFReader(source)
    writer = gguf.GGUFWriter(target, reader.fields["general.architecture"].contents())
    for key, field in reader.fields.items():
        if not key.startswith("GGUF.") and key not in (without, "general.architecture"):
            writer.add_key_value(key, field.contents(), field.types[0], field.types[-1])
    for key, values in lists.items():
        writer.add_array(f"tokenizer.ggml.{key}", values)
    for tensor in reader.tensors:
        writer.add_tensor(tensor.name, tensor.data, raw_dtype=tensor.tensor_type)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return target


def test_flags_variables_and_keys_stretch_the_context_as_an_edited_config_does(tmp_path):
    scaling = json.loads((XING / "config.json").read_text())["rope_scaling"] | {"factor": 32}
    edited = copy(
        XING, tmp_path, config={"rope_scaling": scaling, "max_position_embeddings": 16384}
    )
    context, expected = behaviour(edited)
    assert context == 16384 and expected != pytest.approx(behaviour(XING)[1], abs=0.02)
    keys = "xing4_0.rope.scaling.factor=float:32,xing4_0.context_length=int:16384"
    for model in (XING, TRUNK):
        for flags, env in [
            (["--rope-scaling", "yarn", "--rope-scale", "32", "--yarn-orig-ctx", "512"], None),
            (["--rope-scale", "2", "--rope-freq-scale", "0.03125", "--yarn-beta-fast", "-1"], None),
            ([], {"LLAMA_ARG_ROPE_SCALE": "32"}),
            (["--override-kv", keys], None),
        ]:
            got = behaviour(model, *flags, env=env)
            assert got == (context, pytest.approx(expected, abs=0.002)), (model, flags)


@pytest.mark.parametrize("model", [DEEPSEEK, DEEPSEEK / "model-f16.gguf"])
def test_an_override_reaches_the_tokenizer(model):
    flags = ["--override-kv", "tokenizer.ggml.add_bos_token=bool:false"]
    flags += ["--override-kv", "tokenizer.ggml.eos_token_id=int:50"]
    with Server("-m", model, "-c", "256", *flags) as server:
        assert 0 not in server.post("/tokenize", content="Hi", add_special=True)["tokens"]
        reply = server.post("/completion", prompt=[9], n_predict=9, logit_bias=[[50, 99]])
        assert reply["stop_type"] == "eos"


@pytest.mark.parametrize("model", [XING, TRUNK])
def test_an_override_that_nothing_would_read_is_refused(model):
    line = refusal("-m", model, "--override-kv", "xing4_0.contxt_length=int:9")
    assert "--override-kv xing4_0" in line and "no such" in line


def test_a_refusal_names_the_override_that_mends_it(tmp_path):
    folder = copy(LLAMA, tmp_path, config={"sliding_window": 16})
    remedy = refusal("-m", folder).split()[-2:]
    assert behaviour(folder, *remedy) == behaviour(LLAMA)


def test_generation_config_is_followed(tmp_path):
    settings = {"do_sample": False, "max_new_tokens": 7, "repetition_penalty": 2}
    with Server("-m", copy(LLAMA, tmp_path / "a"), "-c", "512") as plain:
        ask = {"prompt": list(range(20, 150)), "return_tokens": True}
        expected = plain.post(
            "/completion", **ask, n_predict=7, temperature=0, repetition_penalty=2
        )
        first = plain.post("/completion", **ask, n_predict=1, **GREEDY)["tokens"]
    with Server("-m", copy(LLAMA, tmp_path / "b", generation_config=settings), "-c", "512") as ours:
        assert ours.post("/completion", **ask)["tokens"] == expected["tokens"]
        assert len(ours.post("/completion", **ask, n_predict=9)["tokens"]) == 9

    banning = copy(LLAMA, tmp_path / "c", generation_config={"bad_words_ids": [first]})
    suppressing = rewritten(LLAMA / "model-f16.gguf", tmp_path / "c.gguf", suppress_tokens=first)
    for model in (banning, suppressing):
        with Server("-m", model, "-c", "512") as ours:
            assert ours.post("/completion", **ask, n_predict=1, **GREEDY)["tokens"] != first

    stopping = copy(XING, tmp_path / "d", generation_config={"stop_strings": ["two"]})
    with Actor(tmp_path, "-c", "512", model=stopping) as actor:
        actor.will_say("one two three")
        assert actor.complete("Count", max_tokens=30).choices[0].text.strip() == "one"
    repeating = copy(LLAMA, tmp_path / "e", generation_config={"no_repeat_ngram_size": 3})
    assert "generation_config.json: no_repeat_ngram_size" in refusal("-m", repeating)


def test_a_tokenizers_settings_give_transformers_tokens(tmp_path):
    trials = json.loads((FIXTURES / "settings/tokenizers.json").read_text())
    recorded = json.loads((FIXTURES / "settings/token_ids.json").read_text())
    for number, (case, expected) in enumerate(zip(trials["cases"], recorded, strict=True)):
        folder = copy(FIXTURES / case["model"], tmp_path / str(number))
        for name, settings in case["files"].items():
            (folder / name).write_text(json.dumps(settings))
        with Server("-m", folder, "-c", "256") as server:
            ours = [server.post("/tokenize", prompt=text)["tokens"] for text in trials["texts"]]
        assert ours == expected, case


@pytest.mark.parametrize("model", [TRUNK, DEEPSEEK / "model-f16.gguf"])
def test_a_gguf_without_token_types_reads_and_writes_the_same(tmp_path, model):
    def trial(model):
        with Server("-m", model, "-c", "512") as server:
            tokens = server.post("/tokenize", messages=user("Hi 龘\n there"))["tokens"]
            return tokens, server.post("/detokenize", tokens=tokens)

    bare = rewritten(model, tmp_path / "bare.gguf", without="tokenizer.ggml.token_type")
    assert trial(bare) == trial(model)


def test_lora_flags_add_up_and_are_kept_apart_in_the_cache_on_disk(tmp_path):
    def scores(*flags):
        model = ["-m", FIXTURES / "llama-tiny", "--prompt-cache-dir", tmp_path]
        with Server(*model, *flags) as server:
            reply = server.complete(list(range(5, 45)), max_tokens=1, temperature=0, logprobs=1)
            wait_until(
                lambda: any(path.is_file() and path.stat().st_size for path in tmp_path.rglob("*"))
            )
            assert reply.usage.prompt_tokens_details.cached_tokens == 0
            return reply.choices[0].logprobs.token_logprobs

    folder, file = FIXTURES / "lora/all", FIXTURES / "lora/all.gguf"
    whole, halves = scores("--lora", folder), scores("--lora-scaled", f"{folder}:0.5,{file}:0.5")
    assert halves == pytest.approx(whole, abs=0.02) and scores() != pytest.approx(whole, abs=0.02)
