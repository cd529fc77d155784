"""Model files as people have them, and `xingserve inspect`."""

import json
import os
import shutil
import subprocess

import pytest
from harness import BINARY, FIXTURES, GGUFS, GREEDY, Server, refusal, user

DEEPSEEK = FIXTURES / "deepseek3-tiny"
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 1\n"


def inspect(*arguments):
    return subprocess.check_output([BINARY, "inspect", *arguments], text=True)


def answer(model, *flags):
    with Server("-m", model, "-c", "512", *flags) as server:
        # Compare tokens and not text: a GGUF marks more tokens as special, which the text omits.
        prompt = server.render(messages=user("Hi"))
        reply = server.post(
            "/completion", prompt=prompt, n_predict=12, return_tokens=True, **GREEDY
        )
        assert len(reply["tokens"]) > 3
        return prompt, reply["tokens"]


@pytest.fixture
def folder(tmp_path):
    return shutil.copytree(DEEPSEEK, tmp_path / "model", ignore=shutil.ignore_patterns("*.gguf"))


@pytest.mark.parametrize("name", ["deepseek", "deepseek2-lite", "deepseek3", "openpangu"])
def test_each_family_answers_alike_from_both_forms_with_and_without_drafts(name):
    model = FIXTURES / f"{name}-tiny"
    plain = answer(model, "--spec-type", "none")
    assert answer(model / "model-f16.gguf", "--spec-draft-n-min", "9", "--draft", "30") == plain


def test_openpangu_reuses_the_last_turn_also_from_a_q8_0_kv_cache():
    with Server("-m", FIXTURES / "openpangu-tiny", "-c", "2048", "-ctk", "q8_0") as server:
        assert "Q8_0 KV cache" in server.log()
        ask = {"prompt": list(range(150)), "n_predict": 20, "ignore_eos": True, **GREEDY}
        first, second = (server.post("/completion", **ask) for _ in range(2))
        assert first["content"] == second["content"]
        assert second["timings"]["cache_n"] == 144


def test_a_hub_snapshot_of_links_with_settings_in_their_newer_form_is_the_same_model(folder):
    config = json.loads((folder / "config.json").read_text())
    rope = config.pop("rope_scaling") | {"rope_theta": config.pop("rope_theta")}
    rope["rope_type"] = rope.pop("type")
    config |= {"rope_parameters": rope, "eos_token_id": [1, 1]}
    (folder / "config.json").write_text(json.dumps(config, indent=1), newline="\r\n")
    settings = json.loads((folder / "tokenizer_config.json").read_text())
    (folder / "chat_template.jinja").write_text(settings.pop("chat_template"))
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))

    snapshot = folder.parent / "snapshots/abc"
    snapshot.mkdir(parents=True)
    for file in folder.iterdir():
        (snapshot / file.name).symlink_to(f"../../model/{file.name}")
    (folder.parent / "refs").mkdir()
    (folder.parent / "refs/main").write_text("abc")
    assert answer(snapshot) == answer(folder.parent) == answer(DEEPSEEK)
    (folder / "model.safetensors").unlink()
    assert "not yet downloaded" in refusal("-m", snapshot)


def test_a_folder_stands_for_its_one_gguf(tmp_path):
    assert "no GGUF model" in refusal("-m", tmp_path)
    shutil.copy(DEEPSEEK / "model-f16.gguf", tmp_path / "a.gguf.part")
    assert "the download is not finished" in refusal("-m", tmp_path)
    (tmp_path / "a.gguf.part").rename(tmp_path / "a.gguf")
    for companion in ("mmproj-a.gguf", "._a.gguf", "config.json", "a.gguf.aria2"):
        (tmp_path / companion).touch()
    assert "the download is not finished" in refusal("-m", tmp_path)
    (tmp_path / "a.gguf.aria2").unlink()
    assert "deepseek2" in inspect(tmp_path)
    (tmp_path / "b.gguf").touch()
    assert refusal("-m", tmp_path).endswith("name one of a.gguf, b.gguf")


@pytest.mark.parametrize("name", ["model.safetensors", "tokenizer.json"])
def test_an_lfs_pointer_in_a_folder_is_named(folder, name):
    (folder / name).write_text(POINTER)
    assert f"{name}: this is a Git LFS pointer" in refusal("-m", folder)


def test_a_missing_or_half_shard_is_named(tmp_path):
    folder = shutil.copytree(FIXTURES / "llama-tiny", tmp_path / "model")
    shard = folder / "model-00002-of-00003.safetensors"
    os.truncate(shard, 50_000)
    assert refusal("-m", folder).endswith("is the download finished?")
    shard.unlink()
    assert f"shard {shard.name}: No such file" in refusal("-m", folder)


def test_inspect_gives_family_formats_mtp_head_and_memory():
    text = inspect(FIXTURES / "openpangu-tiny/model-f16.gguf")
    assert "openpangu, 4 layers" in text and "F16 9" in text and "yes, 3 chained heads" in text
    # The KV cache has 3 layers of 128 values: 2 bytes each in f16, and 34 bytes for 32 in Q8_0.
    trunk = [GGUFS / "trunk-bf16.gguf", "-c", "1024000000"]
    assert "MTP head      no" in inspect(*trunk)
    assert "786.4 GB  1024000000 tokens" in inspect(*trunk)
    assert "417.8 GB  1024000000 tokens" in inspect(*trunk, "-ctk", "q8_0")
