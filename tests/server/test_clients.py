"""Forms of request that some client sends, and fields of a reply that some client reads."""

import json

import pytest
from harness import CHAT, NO_THINKING, PARCEL, XING, Actor, markup, tool, user
from openai.types.chat import ChatCompletion
from openai.types.responses import Response, ResponseStreamEvent
from pydantic import TypeAdapter

COMPLETIONS, RESPONSES, MESSAGES = "/v1/completions", "/v1/responses", "/v1/messages"


def tokens(server, text):
    return server.post("/tokenize", content=text)["tokens"]


@pytest.mark.parametrize(
    ("written", "read"),
    [
        (rb"cut \ud83e", "cut \ufffd"),
        (rb"\udd80\ud83e\ud83e\udd80\uD83En", "\ufffd\ufffd🦀\ufffdn"),
        (rb"\\ud83e", r"\ud83e"),
        ("raw \ud83e".encode(errors="surrogatepass"), "raw \ufffd"),
    ],
)
def test_half_a_surrogate_pair_becomes_a_replacement_character(actor, written, read):
    body = b'{"%s": 1, "messages": [{"role": "user", "content": "%s"}]}' % (written, written)
    prompt = json.load(actor.request("POST", "/apply-template", body))["prompt"]
    assert prompt == actor.render(messages=user(read))


def test_a_flawed_item_does_not_end_a_conversation(actor):
    cut = {"function": {"name": "ship", "arguments": '{"note": "a\\ud83e"}'}}
    history = [
        *user({"type": "text", "text": "One"}),
        {"role": "assistant", "content": 42, "tool_calls": [cut, {"function": {"name": None}}]},
        *user("Two"),
    ]
    said = "42" + markup("ship", note="a\ufffd") + markup("unknown")
    assert "<_user>One<_bot></think>" + said in actor.render(messages=history)
    call = {"type": "tool_use", "id": "1", "name": "", "input": {}}
    actor.post(MESSAGES + "/count_tokens", messages=[{"role": "assistant", "content": [call]}])
    actor.post(RESPONSES + "/input_tokens", input=[{"type": "function_call", "arguments": "{}"}])


@pytest.mark.parametrize(
    "part",
    [
        {"type": "thinking", "thinking": "Hm."},
        {"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]},
        {"type": "reasoning", "text": "Hm."},
    ],
)
def test_a_part_with_reasoning_is_read_as_reasoning_content(actor, part):
    parts = [part, {"type": "redacted_thinking", "data": "x"}, {"type": "text", "text": "Yes"}]
    prompt = actor.render(messages=[*user("Hi"), {"role": "assistant", "content": parts}])
    assert prompt.endswith("<think>\nHm.\n</think>Yes")


def test_an_effort_of_auto_is_no_effort(actor):
    actor.will_say("Hm.</think>Yes")
    message = actor.chat(user("Hi"), reasoning_effort="auto").choices[0].message
    assert (message.reasoning_content, message.content) == ("Hm.", "Yes")


@pytest.mark.parametrize("skips", [True, False])
@pytest.mark.parametrize("includes", [True, False])
def test_a_control_token_stops_alike_as_text_and_as_an_id(actor, includes, skips):
    fields = {"include_stop_str_in_output": includes, "skip_special_tokens": skips}
    actor.will_say("One<_user>two")
    for stop in [{"stop": ["<_user>"]}, {"stop_token_ids": tokens(actor, "<_user>")}]:
        (choice,) = actor.complete("a", stop | fields).choices
        assert (choice.text, choice.finish_reason) == ("One" + "<_user>" * includes, "stop")
    (choice,) = actor.complete("a", fields, stop="e<_user>t").choices
    assert choice.text == "On" + "e<_user>t" * includes
    (choice,) = actor.complete("a", fields, stop="<_user>three").choices
    assert choice.text == ("Onetwo" if skips else "One<_user>two")


def test_a_marker_stops_the_reasoning_too_and_is_reported(actor):
    actor.will_say("Hm<_user>more</think>Yes")
    fields = {"messages": user("Hi"), "thinking": {"type": "adaptive"}}
    reply = actor.post(MESSAGES, stop_sequences=["<_user>"], **fields)
    assert (reply["stop_reason"], reply["stop_sequence"]) == ("stop_sequence", "<_user>")
    assert [block["thinking"] for block in reply["content"]] == ["Hm"]


def test_no_stop_string_counts_before_min_tokens(actor):
    actor.will_say("1x2x3x4")
    assert actor.complete("a", {"min_tokens": 3}, stop="x").choices[0].text == "1x2"


def test_a_reasoning_summary_goes_there_and_back(actor):
    actor.will_say("Hm, yes.</think>Sure.")
    body = {"input": "Hi", "reasoning": {"summary": "auto"}}
    whole, events = actor.post(RESPONSES, **body), actor.events(RESPONSES, **body)
    Response.model_validate(whole)
    TypeAdapter(list[ResponseStreamEvent]).validate_python(events)
    summary = [{"type": "summary_text", "text": "Hm, yes."}]
    assert (
        whole["output"][0]["summary"] == events[-1]["response"]["output"][0]["summary"] == summary
    )
    added, *deltas, text, done = [event for event in events if "summary_index" in event]
    assert added["type"] == "response.reasoning_summary_part.added" and [done["part"]] == summary
    assert "".join(event["delta"] for event in deltas) == text["text"] == "Hm, yes."
    actor.script.write_text(json.dumps([{"cue": "<think>\nHm, yes.\n", "say": "</think>Seen."}]))
    history = [*user("Hi"), {"type": "reasoning", "summary": summary}]
    assert actor.sdk.responses.create(input=history).output_text == "Seen."


def test_the_end_of_the_context_is_told_apart(tmp_path):
    with Actor(tmp_path, "-c", "64") as server:
        server.will_say("1" * 100)
        for limit, reason in [(5, "max_tokens"), (500, "model_context_window_exceeded")]:
            body = {"messages": user("Hi"), "max_tokens": limit}
            assert server.post(MESSAGES, **body)["stop_reason"] == reason
            assert server.events(MESSAGES, **body)[-2]["delta"]["stop_reason"] == reason
        error = server.post(CHAT, 400, messages=user("1" * 100))["error"]
        assert "context_length_exceeded" in error["message"]
        assert (
            error["n_prompt_tokens"] == server.post("/tokenize", messages=user("1" * 100))["count"]
        )


def test_a_chat_reply_has_its_null_refusals(actor):
    actor.will_say("Yes")
    (choice,) = actor.post(CHAT, messages=user("Hi"), logprobs=True, **NO_THINKING)["choices"]
    assert choice["message"]["refusal"] is None and choice["logprobs"]["refusal"] is None


def custom(name, **more):
    return {"type": "custom", "custom": {"name": name, **more}}


def test_chats_custom_tools_go_there_and_back(actor):
    patch = '+ "重"\n-\\n'
    said = markup("patch", input=patch) + markup("ship", zip=1)
    fields = {"messages": user("Hi"), "tools": [custom("patch"), tool("ship", PARCEL)]}
    actor.will_say(said)
    (whole,) = ChatCompletion.model_validate(actor.post(CHAT, **fields, **NO_THINKING)).choices
    with actor.sdk.chat.completions.stream(
        model="any", extra_body=fields | NO_THINKING, messages=[]
    ) as stream:
        (streamed,) = stream.until_done().current_completion_snapshot.choices
    for choice in [whole, streamed]:
        first, second = [call.to_dict() for call in choice.message.tool_calls]
        assert (first["type"], first["custom"]) == ("custom", {"name": "patch", "input": patch})
        assert (second["function"]["arguments"], choice.finish_reason) == (
            '{"zip":"1"}',
            "tool_calls",
        )
    assert said in actor.render(messages=[*user("Hi"), whole.message.to_dict()])


def test_a_custom_tool_can_be_forced_and_follows_its_grammar(actor):
    actor.will_say(markup("pin", input="123456"))
    grammar = {"type": "grammar", "grammar": {"syntax": "regex", "definition": "[0-9]{4}"}}
    fields = {"tools": [tool("ship"), custom("pin", format=grammar)], "tool_choice": custom("pin")}
    (call,) = (
        actor.chat(user("Hi"), NO_THINKING, temperature=0, **fields).choices[0].message.tool_calls
    )
    assert call.custom.input == "1234"


def test_the_older_function_call_is_streamed_in_its_own_form(actor):
    actor.will_say(markup("ship", zip=1))
    functions = [{"name": "ship", "parameters": PARCEL}]
    chunks = list(actor.chat(user("Hi"), NO_THINKING, functions=functions, stream=True))
    first, *rest = filter(None, (chunk.choices[0].delta.function_call for chunk in chunks))
    assert (first.name, "".join(call.arguments for call in rest)) == ("ship", '{"zip":"1"}')
    assert chunks[-1].choices[0].finish_reason == "function_call"


def test_a_tool_choice_of_none_keeps_the_cached_prompt(actor):
    actor.will_say("No.")
    fields = {"messages": user("Keep this."), "tools": [tool("ship", PARCEL)]}
    assert actor.render(tool_choice="none", **fields) == actor.render(**fields)
    actor.post(CHAT, **fields)
    usage = actor.post(CHAT, tool_choice="none", **fields)["usage"]
    assert usage["prompt_tokens_details"]["cached_tokens"] >= usage["prompt_tokens"] - 16


@pytest.mark.parametrize("before", ["", "No."])
def test_a_tool_choice_of_none_bans_a_call_that_is_spelled_out(plain_actor, before):
    plain_actor.will_say(before + '<tool_call>{"name": "ship", "arguments": {}}</tool_call>')
    (choice,) = plain_actor.chat(user("Hi"), tools=[tool("ship")], tool_choice="none").choices
    assert (choice.message.content, choice.message.tool_calls) == (before, None)


def test_a_chats_tokens_can_be_counted(actor):
    actor.will_say("Yes")
    body = {"messages": user("Hi"), "tools": [tool("ship", PARCEL)]}
    expected = actor.post(CHAT, **body)["usage"]["prompt_tokens"]
    for path in [CHAT, "/chat/completions"]:
        assert actor.post(path + "/input_tokens", **body)["input_tokens"] == expected


def test_tokenizer_info_leads_lm_evaluation_harness_to_the_end_token(actor):
    info = actor.get("/tokenizer_info")
    assert info["chat_template"] == (XING / "chat_template.jinja").read_text()
    assert (info["eos_token"], info["model_max_length"]) == ("<_end>", 32768)
    assert actor.post("/tokenize", prompt=info["eos_token"], add_special_tokens=False)[
        "tokens"
    ] == [2]


def test_a_prompt_may_mix_ids_and_text(actor):
    actor.will_say("Yes")
    fields = {"response_fields": ["prompt", "tokens_evaluated"]}
    joined = [300, *tokens(actor, "the end"), 301]
    expected = {
        "prompt": actor.post("/detokenize", tokens=joined)["content"],
        "tokens_evaluated": len(joined),
    }
    assert actor.post("/completion", prompt=[300, "the end", 301], **fields) == expected
    prompts = [[300, "the end", 301], {"prompt_string": "Hi"}, "Hi"]
    mixed, wrapped, plain = actor.post("/completion", prompt=prompts, **fields)
    assert (mixed, wrapped) == (expected, plain)
    actor.post("/completion", 400, prompt={"prompt_string": "Hi", "multimodal_data": ["AA=="]})


def test_llama_servers_summary_of_a_completion(actor):
    actor.will_say("1\n2345")
    fields = ["has_new_line", "generation_settings/logit_bias", "absent"]
    body = {"prompt": "a", "n_predict": 5, "response_fields": fields, "ignore_eos": True}
    biases = [{"token": 300, "bias": 0.5}, {"token": 2, "bias": None}]
    last = actor.events("/completion", logit_bias=[[300, 0.5]], **body)[-1]
    assert last == {"has_new_line": True, "generation_settings/logit_bias": biases}
    verbose = actor.post(CHAT, messages=user("Hi"), verbose=True)["__verbose"]
    assert verbose["prompt"] == actor.render(messages=user("Hi"))


@pytest.mark.parametrize("path", [CHAT, RESPONSES, COMPLETIONS, "/completion"])
def test_progress_starts_at_the_cached_tokens_and_ends_at_the_total(actor, path):
    actor.will_say("</think>Yes")
    text = path * 10
    body = {"messages": user(text), "input": text, "prompt": text, "timings_per_token": True}
    for is_cached in [False, True]:
        events = actor.events(path, return_progress=True, **body)
        first, *_, last = [event for event in events if "prompt_progress" in event]
        progress = first["prompt_progress"]
        assert progress["processed"] == progress["cache"]
        assert progress["cache"] > 0 or not is_cached
        assert (first["timings"]["prompt_n"], first["timings"]["prompt_ms"]) == (0, 0)
        assert last["prompt_progress"]["processed"] == progress["total"]
    assert not any("prompt_progress" in event for event in actor.events(path, **body))


def test_reasoning_is_on_by_default_whatever_marks_it(tmp_path):
    template = "{{ messages[0].content }}{% if not enable_thinking %}[no reasoning]{% endif %}"
    with Actor(tmp_path, "--chat-template", template) as server:
        assert server.render(messages=user("Hi")) == "Hi"
        assert server.render(messages=user("Hi"), **NO_THINKING) == "Hi[no reasoning]"
