"""What a model's files say about its chat format, its special tokens and its stops."""

import json
import shutil
import time

import pytest
from harness import FIXTURES, GGUFS, XING, Actor, Server, tool, user

LLAMA = FIXTURES / "llama-tiny"
BOS = "<｜begin▁of▁sentence｜>"


def copy(model, tmp_path, **files):
    """The folder with more settings in each of the named JSON files."""
    folder = shutil.copytree(model, tmp_path / "model", ignore=shutil.ignore_patterns("*.gguf"))
    for name, settings in files.items():
        path = folder / f"{name}.json"
        old = json.loads(path.read_text()) if path.exists() else {}
        path.write_text(json.dumps(old | settings))
    return folder


def rendered(model, *flags, **body):
    with Server("-m", model, "-c", "256", *flags) as server:
        return server.render(messages=user("Hi"), **body)


@pytest.mark.parametrize("place", ["list", "files"])
def test_a_request_with_tools_gets_the_tool_use_template(tmp_path, place):
    templates = {"default": "plain", "tool_use": "with {{ tools[0].function.name }}", "rag": "no"}
    listed = [{"name": name, "template": source} for name, source in templates.items()]
    settings = {"chat_template": listed if place == "list" else "outdated"}
    folder = copy(LLAMA, tmp_path, tokenizer_config=settings)
    if place == "files":
        (folder / "chat_template.jinja").write_text(templates["default"])
        (folder / "additional_chat_templates").mkdir()
        (folder / "additional_chat_templates/tool_use.jinja").write_text(templates["tool_use"])
    with Server("-m", folder, "-c", "256") as server:
        assert server.render(messages=user("Hi")) == "plain"
        assert server.render(messages=user("Hi"), tools=[tool("send")]) == "with send"
        assert server.get("/props")["chat_template_caps"]["supports_tools"]
    assert rendered(folder, "--chat-template", "{{ 1 }}", tools=[tool("send")]) == "1"


def test_a_template_gets_every_named_token(tmp_path):
    source = "{{ bos_token }} {{ pad_token }} {{ sep_token }} {{ eot_token }} {{ boi_token }} "
    source += "{{ unk_token }} {{ mask_token is defined }}"
    folder = copy(
        LLAMA,
        tmp_path,
        tokenizer_config={
            "chat_template": source,
            "pad_token": "<_user>",
            "eot_token": "<_bot>",
            "extra_special_tokens": {"boi_token": "<_system>"},
            "model_max_length": float("inf"),
        },
        special_tokens_map={"pad_token": {"content": "<_pad>"}, "sep_token": "<_sep>"},
    )
    assert rendered(folder) == "<_start> <_pad> <_sep> <_bot> <_system> <_unk> False"
    gguf = FIXTURES / "deepseek3-tiny/model-f16.gguf"
    assert rendered(gguf, "--chat-template", "{{ pad_token }}") == "<｜end▁of▁sentence｜>"


@pytest.mark.parametrize(
    ("model", "start", "count"),
    [
        ("deepseek3-tiny/model-f16.gguf", "", 1),
        ("deepseek3-tiny/model-f16.gguf", "{{ bos_token }}", 1),
        ("deepseek3-tiny", "", 0),
    ],
)
def test_a_chat_has_one_bos_if_a_gguf_asks_for_it(model, start, count):
    source = start + "{{ messages[0].content }}"
    with Server("-m", FIXTURES / model, "-c", "256", "--chat-template", source) as server:
        text = server.post("/tokenize", content="Hi")["tokens"]
        assert server.post("/tokenize", messages=user("Hi"))["tokens"] == [0] * count + text
        assert server.chat(user("Hi"), max_tokens=1).usage.prompt_tokens == count + len(text)
        assert server.post("/tokenize", messages=user(BOS))["tokens"].count(0) == count


def test_chatml_ends_a_turn_also_where_its_end_is_no_token(tmp_path):
    with Actor(tmp_path, "-c", "512", model=LLAMA) as actor:
        actor.will_say("Hi<|im_end|>\n<|im_start|>user\nMore")
        choice = actor.chat(user("Hello")).choices[0]
        assert (choice.message.content.strip(), choice.finish_reason) == ("Hi", "stop")
        assert actor.post("/v1/messages", messages=user("Hello"))["stop_reason"] == "end_turn"
        assert "More" in actor.complete("Hello", max_tokens=60).choices[0].text


def test_a_thinking_model_thinks_unless_it_is_told_not_to():
    source = "<think>\n{% if not enable_thinking %}{{ '</think>' }}{% endif %}"
    with Server("-m", GGUFS / "trunk-bf16.gguf", "-c", "256", "--chat-template", source) as server:
        assert server.render(messages=user("Hi")) == "<think>\n"
        assert server.render(messages=user("Hi"), enable_thinking=False) == "<think>\n</think>"
    # DeepSeek-V3.1's own template calls the switch `thinking`, and has it off by default.
    source = "{{ '<think>' if thinking or enable_thinking is none else '</think>' }}"
    assert rendered(XING, "--chat-template", source) == "</think>"


def test_a_template_gets_todays_date():
    before = time.strftime("%d %b %Y")
    text = rendered(XING, "--chat-template", "{{ date_string | default('26 Jul 2024') }}")
    assert text in (before, time.strftime("%d %b %Y"))


def test_mistrals_think_tags_hold_reasoning(tmp_path):
    folder = copy(FIXTURES / "deepseek3-tiny", tmp_path)
    tokenizer = json.loads((folder / "tokenizer.json").read_text())
    vocabulary = tokenizer["model"]["vocab"]
    for token, tag in zip(tokenizer["added_tokens"][-2:], ["[THINK]", "[/THINK]"], strict=True):
        if token["content"] in vocabulary:
            vocabulary[tag] = vocabulary.pop(token["content"])
        token |= {"content": tag, "special": True}
    (folder / "tokenizer.json").write_text(json.dumps(tokenizer))
    with Actor(tmp_path, "--chat-template", "chatml", model=folder) as server:
        server.will_say("[THINK]Hm.[/THINK]Yes")
        message = server.chat(user("Hi"), temperature=0).choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", "Yes")
