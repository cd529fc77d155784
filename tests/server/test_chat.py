import json

import openai
import pytest
from harness import GREEDY, NO_THINKING, XING, user

QUESTION = user("are and weather question")
# The fixture's greedy continuation of that question, which never closes its reasoning.
REASONING = 'put Xgn#nunctionnowlrgu":ou little foypuparametersog within");{こ caféamlse'
CASES = json.loads((XING / "chat_cases.json").read_text())["cases"]


def test_a_reply_has_the_fixtures_text_as_reasoning(xing):
    reply = xing.chat(QUESTION, GREEDY, max_tokens=24)
    (choice,) = reply.choices
    assert (choice.message.reasoning_content, choice.message.content) == (REASONING, "")
    assert (choice.finish_reason, choice.message.role) == ("length", "assistant")
    assert (reply.object, reply.model, reply.id[:9]) == ("chat.completion", "tiny", "chatcmpl-")
    usage = reply.usage
    assert (usage.prompt_tokens, usage.completion_tokens, usage.total_tokens) == (13, 24, 37)
    assert usage.completion_tokens_details.reasoning_tokens == 24
    assert 0 < reply.timings["draft_n_accepted"] < reply.timings["draft_n"]


def test_closing_the_reasoning_starts_the_content(xing):
    options = {"max_tokens": 60, "seed": 3, "logit_bias": {"10": 5, "2": -100}}
    message = xing.chat(QUESTION, **options).choices[0].message
    assert message.reasoning_content and message.content
    raw = xing.chat(QUESTION, {"reasoning_format": "none"}, **options).choices[0].message
    reasoning, answer = raw.content.split("</think>", 1)
    assert (reasoning.strip(), answer.lstrip()) == (message.reasoning_content, message.content)
    assert not hasattr(raw, "reasoning_content")


@pytest.mark.parametrize("extra", [NO_THINKING, {"reasoning_effort": "none"}])
def test_thinking_can_be_turned_off(xing, extra):
    assert xing.render(messages=QUESTION, **extra).endswith("<_bot></think>")
    message = xing.chat(QUESTION, GREEDY | extra, max_tokens=8).choices[0].message
    assert message.content and not hasattr(message, "reasoning_content")


@pytest.mark.parametrize("seed", range(4))
def test_a_stream_adds_up_to_the_unstreamed_reply(xing, seed):
    options = {"max_tokens": 80, "seed": seed, "n": 2, "logit_bias": {"10": 4}, "stop": ["e a"]}
    options |= {"logprobs": True, "top_logprobs": 3}
    whole = xing.chat(QUESTION, **options)
    *chunks, last = xing.chat(
        QUESTION, stream=True, stream_options={"include_usage": True}, **options
    )
    assert (last.choices, last.usage) == ([], whole.usage)
    assert len({(chunk.id, chunk.created) for chunk in [*chunks, last]}) == 1
    for choice in whole.choices:
        parts = [chunk.choices[0] for chunk in chunks if chunk.choices[0].index == choice.index]
        assert parts[0].delta.role == "assistant"
        assert [p.finish_reason for p in parts if p.finish_reason] == [choice.finish_reason]
        for field in ["content", "reasoning_content"]:
            streamed = "".join(getattr(part.delta, field, None) or "" for part in parts)
            assert streamed == getattr(choice.message, field, "")
            tables = [part.logprobs for part in parts if part.logprobs]
            logprobs = [entry for table in tables for entry in getattr(table, field, [])]
            assert logprobs == getattr(choice.logprobs, field, [])


def test_the_sdks_stream_helper_works(xing):
    options = {"model": "x", "messages": QUESTION, "max_tokens": 20, "seed": 1}
    options["extra_body"] = NO_THINKING | {"min_tokens": 20}
    with xing.sdk.chat.completions.stream(**options) as stream:
        text = "".join(event.delta for event in stream if event.type == "content.delta")
    assert text == xing.sdk.chat.completions.create(**options).choices[0].message.content


def test_without_include_usage_every_chunk_has_a_choice(xing):
    *chunks, done = xing.events("/v1/chat/completions", messages=QUESTION, max_tokens=5)
    assert done == "[DONE]" and all(chunk["choices"] for chunk in chunks)
    assert chunks[-1]["timings"]["predicted_n"] > 0


def test_each_choice_has_its_own_seed(xing):
    def reasonings(**options):
        choices = xing.chat(QUESTION, max_tokens=12, **options).choices
        return [choice.message.reasoning_content for choice in choices]

    three = reasonings(n=3, seed=7)
    assert len(set(three)) == 3
    assert three == reasonings(seed=7) + reasonings(seed=8) + reasonings(seed=9)


def test_a_stop_string_leaves_the_reasoning_alone(actor):
    for _ in actor.each_cutting("One.\n\nTwo.\n</think>\n\nThree.\n\nFour."):
        (choice,) = actor.chat(QUESTION, stop="\n\n").choices
        said = choice.message.reasoning_content, choice.message.content, choice.finish_reason
        assert said == ("One.\n\nTwo.", "Three.", "stop")


def test_the_reasonings_logprobs_are_apart_from_the_contents(actor):
    actor.will_say("Hm.\n</think>\n\n龘 is rare")
    reply = actor.post("/v1/chat/completions", messages=QUESTION, logprobs=True)
    logprobs = reply["choices"][0]["logprobs"]
    assert logprobs.pop("refusal") is None
    texts = {part: bytes(b for e in logprobs[part] for b in e["bytes"]) for part in logprobs}
    assert texts["reasoning_content"].split() == [b"Hm.", b"</think>"]
    assert texts["content"].decode() == "龘 is rare<_end>"
    assert sum(map(len, logprobs.values())) == reply["usage"]["completion_tokens"]


@pytest.mark.parametrize("extra", [None, {"reasoning_budget_tokens": 99}])
def test_a_think_tag_in_the_answer_is_text(actor, extra):
    text = "Split on `</think>` and drop `<think>` too."
    for _ in actor.each_cutting("Hm.</think>" + text):
        message = actor.chat(QUESTION, extra).choices[0].message
        assert (message.reasoning_content, message.content) == ("Hm.", text)


def test_control_tokens_show_if_the_request_asks(actor):
    actor.will_say("a<_pad>b")
    for skip, text in [(None, "ab"), (False, "a<_pad>b")]:
        reply = actor.chat(QUESTION, NO_THINKING | {"skip_special_tokens": skip})
        assert reply.choices[0].message.content == text


def test_a_stop_string_over_several_tokens_hides_what_speculation_accepted_after_it(actor):
    options = {"stop": ["en bl"], "logprobs": True}
    for _ in actor.each_cutting("red green blue and many more"):
        whole = actor.chat(QUESTION, NO_THINKING, **options)
        (choice,) = whole.choices
        assert (choice.message.content, choice.finish_reason) == ("red gre", "stop")
        tokens = [entry.token for entry in choice.logprobs.content]
        assert len(tokens) == whole.usage.completion_tokens and "en bl" not in "".join(tokens[:-1])
        chunks = actor.chat(QUESTION, NO_THINKING, stream=True, **options)
        assert "".join(chunk.choices[0].delta.content or "" for chunk in chunks) == "red gre"


def test_a_second_turn_reuses_the_first(xing):
    history = [{"role": "system", "content": "The weather is a question. " * 20}, *user("one")]
    first = xing.chat(history, max_tokens=1).usage
    second = xing.chat(
        [*history, {"role": "assistant", "content": "a"}, *user("two")], max_tokens=1
    )
    cached = second.usage.prompt_tokens_details.cached_tokens
    assert first.prompt_tokens_details.cached_tokens == 0
    assert first.prompt_tokens - 20 < cached == second.timings["cache_n"]
    fresh = xing.chat(history, {"cache_prompt": False}, max_tokens=1)
    assert fresh.usage.prompt_tokens_details.cached_tokens == 0


@pytest.mark.parametrize("case", [c for c in CASES if "parts" not in c["name"]])
def test_the_recorded_conversations_render_and_tokenize(xing, case):
    body = {"messages": case["messages"], "tools": case.get("tools"), "add_generation_prompt": True}
    body["chat_template_kwargs"] = {"enable_thinking": case.get("enable_thinking")}
    assert xing.render(**body) == case["text"]
    assert xing.post("/tokenize", **body)["tokens"] == case["ids"]


def test_content_parts_and_nulls_render_like_plain_text(xing):
    roles = ["developer", "user", "assistant", "tool"]
    parts = [{"type": "text", "text": "one"}, {"type": "text", "text": "two"}]
    plain = xing.render(messages=[{"role": role, "content": "one\ntwo"} for role in roles])
    assert xing.render(messages=[{"role": role, "content": parts} for role in roles]) == plain
    assert plain.count("one\ntwo") == 4
    only_reasoning = {
        "role": "assistant",
        "content": None,
        "reasoning_content": "hm",
        "tool_calls": None,
    }
    call = {"role": "assistant", "tool_calls": [{"function": {"name": "ship", "arguments": "{}"}}]}
    messages = [*QUESTION, only_reasoning, *QUESTION, call, {"role": "tool", "content": None}]
    nulls = dict.fromkeys(["stop", "tools", "seed", "response_format", "max_tokens", "stream", "n"])
    assert "None" not in xing.render(messages=messages, **nulls)
    xing.post("/v1/chat/completions", messages=messages, n_predict=1, **nulls)


@pytest.mark.parametrize("key", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize(
    ("arguments", "shown"),
    [('{"zip": "1"}', "<param_key>zip</param_key>"), ('{"zip":"101', '{"zip":"101'), ("", "ship<")],
)
def test_tool_history_renders_even_when_a_call_was_cut_off(xing, key, arguments, shown):
    call = {"function": {"name": "ship", "arguments": arguments}}
    turn = {"role": "assistant", key: "marker-77", "tool_calls": [call]}
    prompt = xing.render(messages=[*QUESTION, turn, {"role": "tool", "content": "ok"}])
    assert shown in prompt and "marker-77" in prompt
    xing.chat([*QUESTION, turn, {"role": "tool", "content": "ok"}, *QUESTION], max_tokens=1)


def test_a_final_assistant_message_is_continued(xing):
    messages = [*QUESTION, {"role": "assistant", "content": "It is"}]
    assert xing.render(messages=messages).endswith("</think>It is")


@pytest.mark.parametrize("stream", [False, True])
def test_overflow_is_a_400_in_the_words_that_agents_know(xing, stream):
    with pytest.raises(openai.BadRequestError) as caught:
        xing.chat(user("word " * 30_000), stream=stream)
    error = caught.value
    assert (error.code, error.type) == ("context_length_exceeded", "exceed_context_size_error")
    assert "exceeds the available context size" in error.message
    assert "maximum context length is 8192 tokens" in error.message
    count = xing.post("/tokenize", messages=user("word " * 30_000))["count"]
    assert (error.body["n_prompt_tokens"], error.body["n_ctx"]) == (count, 8192)


@pytest.mark.parametrize("turn", [{"content": "<think>\nLet me"}, {"reasoning_content": "Let me"}])
def test_unfinished_reasoning_is_continued_as_reasoning(xing, turn):
    messages = [*QUESTION, {"role": "assistant", **turn}]
    assert xing.render(messages=messages).endswith("<_bot><think>\nLet me")
    message = xing.chat(messages, GREEDY, max_tokens=4).choices[0].message
    assert message.reasoning_content and not message.content


def test_only_requests_with_the_same_salt_share_a_prefix(xing):
    def cached(salt):
        usage = xing.chat(user("salt " * 40), {"cache_salt": salt}, max_tokens=1).usage
        return usage.prompt_tokens_details.cached_tokens > 0

    assert [cached(salt) for salt in ["a", "b", None, "a"]] == [False, False, False, True]
