"""What a client sends reaches the model, or the client is told that it cannot."""

import json
import typing

import pytest
from anthropic.types.beta import message_create_params
from harness import CHAT, FIXTURES, NO_THINKING, PARCEL, Actor, markup, tool, user
from openai.types import completion_create_params
from openai.types.chat import completion_create_params as chat_create_params
from openai.types.responses import Response, response_create_params

RESPONSES, MESSAGES = "/v1/responses", "/v1/messages"
LONG = "100000000000000000001"


def sees(actor, path, cue, **body):
    """Whether the prompt holds the cue."""
    actor.script.write_text(json.dumps([{"say": "No."}, {"cue": cue, "say": "Seen."}]))
    return "Seen." in json.dumps(actor.post(path, **NO_THINKING, **body))


def call(id, city):
    return {"id": id, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}


def result(id, text):
    return {"role": "tool", "tool_call_id": id, "content": text}


@pytest.mark.parametrize(
    "ids, results, shown",
    [
        ("ab", [result("b", "hot"), result("a", "cold")], ["cold", "hot"]),
        ("ab", [result("b", "hot")], ["[no result]", "hot"]),
        ("ab", [result("b", "hot"), *user("Well?"), result("a", "cold")], ["cold", "hot"]),
        ("ab", [result("x", "3"), result("b", "hot"), result("a", "cold")], ["cold", "hot", "3"]),
        ("ab", [result("a", "cold"), result("a", "3"), result("b", "hot")], ["cold", "hot", "3"]),
        ("aa", [result("a", "cold"), result("a", "hot")], ["cold", "hot"]),
        ("ab", [result(None, "cold"), result("x", "hot"), result("y", "3")], ["cold", "hot", "3"]),
    ],
)
def test_results_are_shown_in_the_order_of_their_calls(actor, ids, results, shown):
    calls = {"role": "assistant", "tool_calls": [call(ids[0], "Oslo"), call(ids[1], "Cairo")]}
    prompt = actor.render(messages=[*user("Weather?"), calls, *results])
    assert "".join(f"<tool_response>{text}</tool_response>" for text in shown) in prompt


@pytest.mark.parametrize(
    "text", ["Split on `</think>` and drop `<think>` too.", "Use <think>a</think> tags"]
)
def test_a_think_tag_that_a_past_answer_mentions_is_kept(actor, text):
    for said in [text, f"<think>\nHm.\n</think>{text}", f"Hm.\n</think>{text}"]:
        messages = [*user("How?"), {"role": "assistant", "content": said}, *user("Thanks")]
        assert f"<_bot></think>{text}<_end>" in actor.render(messages=messages)


def test_a_users_name_and_a_tools_own_data_reach_the_model(actor):
    files = [{"type": "file", "name": "a.txt"}, {"type": "user_profile", "signature": "Ada"}]
    messages = [
        {"role": "user", "name": "Ada", "content": "Hi"},
        result("a", files),
        result("b", {"id": int(LONG)}),
    ]
    prompt = actor.render(messages=messages)
    assert "<_user>Ada: Hi" in prompt and LONG in prompt
    assert all(json.dumps(file, separators=",:") in prompt for file in files)


def test_a_long_number_keeps_its_digits(actor):
    arguments = f'{{"kg": {LONG}, "tags": [-{LONG}, 0.1{LONG}, 1.5], "zip": "{LONG}"}}'
    cue = markup("ship", kg=LONG, tags=f"[-{LONG}, 0.1{LONG}, 1.5]", zip=LONG)
    actor.script.write_text(json.dumps([{"cue": cue, "say": markup("ship", kg=LONG)}]))
    past = {"name": "ship", "arguments": "ARGUMENTS"}
    used = {"type": "tool_use", "name": "ship", "input": "ARGUMENTS"}
    for path, field, turn, offered in [
        (CHAT, "messages", {"role": "assistant", "tool_calls": [{"function": past}]}, tool("ship")),
        (RESPONSES, "input", {"type": "function_call", **past}, {"name": "ship"}),
        (MESSAGES, "messages", {"role": "assistant", "content": [used]}, {"name": "ship"}),
    ]:
        body = json.dumps({field: [turn, *user("Again")], "tools": [offered], **NO_THINKING})
        for spelling in [arguments, json.dumps(arguments)]:
            reply = actor.request("POST", path, body.replace('"ARGUMENTS"', spelling))
            assert f'"kg":{LONG}}}' in reply.read().decode().replace("\\", "")


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize(
    "block, cue",
    [
        (
            {"type": "search_result", "source": "a.txt", "title": "Owls", "content": [text("Hoo")]},
            "Title: Owls\nSource: a.txt\nHoo",
        ),
        (
            {
                "type": "document",
                "title": "Owls",
                "context": "From 1990",
                "source": {"type": "content", "content": [text("Hoo"), text("Hoot")]},
            },
            "Title: Owls\nContext: From 1990\nHoo\nHoot",
        ),
        ({"type": "document", "source": {"type": "text", "data": "Hoo"}}, "Hoo"),
        ({"type": "browser_state", "tabs": [{"title": "Owls"}]}, '"title":"Owls"'),
        ({"type": "novel", "words": "Hoo"}, '"words":"Hoo"'),
    ],
)
def test_a_block_is_in_the_prompt_alone_and_within_a_result(actor, block, cue):
    for content in [[block], [{"type": "tool_result", "tool_use_id": "a", "content": [block]}]]:
        assert sees(actor, MESSAGES, cue, messages=user(content))


def test_an_image_is_refused_when_it_is_sent_and_noted_afterwards(actor):
    for path, field, kind in [
        (CHAT, "messages", "image_url"),
        (RESPONSES, "input", "input_image"),
        (MESSAGES, "messages", "image"),
    ]:
        sent = user([{"type": kind}])
        actor.post(path, status=400, **{field: [*sent, {"role": "system", "content": "Hm"}]})
        assert sees(actor, path, f"[{kind} left out", **{field: [*sent, *user("Never mind")]})


def test_anthropics_hosted_calls_in_a_history_are_shown_with_their_results(actor):
    found = {"type": "web_search_result", "title": "Owls", "encrypted_content": "x" * 99}
    said = [
        {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {"query": "owls"}},
        {"type": "web_search_tool_result", "tool_use_id": "a", "content": [found]},
        {"type": "compaction", "content": "We spoke of owls."},
    ]
    cue = (
        f"{markup('web_search', query='owls')}<_end>\n<_observation><tool_response>"
        '{"type":"web_search_result","title":"Owls"}</tool_response><_bot></think>We spoke of owls.'
    )
    history = [*user("Owls?"), {"role": "assistant", "content": said}, *user("And?")]
    assert sees(actor, MESSAGES, cue, messages=history)


def test_a_system_message_can_change_the_tools_and_be_cleared(actor):
    tools = [{"name": name, "input_schema": {}, "input_examples": [{"a": 7}]} for name in "xy"]
    added = {"type": "tool_definition", "definition": {"name": "z", "input_schema": {}}}
    changes = [
        {"type": "tool_removal", "tool": {"type": "tool_reference", "name": "x"}},
        {"type": "tool_addition", "tool": added},
    ]
    hint = {"role": "system", "content": "Hurry", "clear_at": "next_user_message"}
    history = [*user("Hi"), {"role": "system", "content": changes}, hint]
    cues = ['"name": "x"', '"name": "y"', '"name": "z"', '[{\\"a\\":7}]', "Hurry"]
    seen = [sees(actor, MESSAGES, cue, messages=history, tools=tools) for cue in cues]
    assert seen == [False, True, True, True, True]
    assert not sees(actor, MESSAGES, "Hurry", messages=history + user("And?"), tools=tools)


@pytest.mark.parametrize(
    "items, cue",
    [
        (
            [
                {
                    "type": "mcp_call",
                    "id": "m",
                    "name": "roll",
                    "arguments": '{"n":6}',
                    "output": "4",
                }
            ],
            f"{markup('roll', n=6)}<_end>\n<_observation><tool_response>4</tool_response>",
        ),
        (
            [
                {"type": "local_shell_call", "call_id": "c", "action": {"command": ["ls"]}},
                {"type": "local_shell_call_output", "id": "c", "output": "a.txt"},
            ],
            markup("local_shell", action='{"command": ["ls"]}')
            + "<_end>\n<_observation><tool_response>a.txt<",
        ),
        ([{"type": "shell_call_output", "output": [{"stdout": "a.txt"}]}], '"stdout":"a.txt"'),
        ([{"type": "current_time_reminder", "current_time": "noon"}], "noon"),
        ([{"type": "compaction", "encrypted_content": "x"}], "earlier turns left out"),
        ([{"type": "reasoning", "summary": [{"type": "summary_text", "text": "Hm."}]}], "Hm."),
        ([{"type": "additional_tools", "tools": [{"name": "roll"}]}], '"name": "roll"'),
        ([{"type": "tool_search_output", "tools": [{"name": "roll"}]}], '"name": "roll"'),
    ],
)
def test_every_item_of_a_history_is_in_the_prompt(actor, items, cue):
    actor.script.write_text(json.dumps([{"cue": cue, "say": "</think>Seen."}]))
    assert actor.sdk.responses.create(input=[*user("Hi"), *items]).output_text == "Seen."


def test_a_configuration_update_is_followed(actor):
    def update(**changes):
        return [*user("Hi"), {"type": "configuration_update", **changes}]

    actor.script.write_text(json.dumps([{"cue": "<_bot></think>", "say": "8"}]))
    seven = {"format": {"type": "json_schema", "name": "n", "schema": {"const": 7}}}
    items = update(reasoning={"effort": "none"}, text=seven)
    reply = actor.sdk.responses.create(input=items, reasoning={"effort": "high"})
    assert (reply.output_text, reply.usage.output_tokens_details.reasoning_tokens) == ("7", 0)

    x, y, z = ({"type": "function", "name": name} for name in "xyz")
    for change, offered in [
        ({"remove": [x], "add": [{"definition": z}]}, "yz"),
        ({"replace": [{"reference": x}]}, "x"),
    ]:
        body = {"input": update(tools=change), "tools": [x, y]}
        seen = [name for name in "xyz" if sees(actor, RESPONSES, f'"name": "{name}"', **body)]
        assert seen == list(offered)


def test_a_search_for_tools_that_the_client_runs_is_offered(actor):
    search = {"type": "tool_search", "execution": "client", "parameters": PARCEL}
    actor.will_say(markup("tool_search", note="post"))
    body = {"input": "Hi", "tools": [search], **NO_THINKING}
    for reply in [actor.post(RESPONSES, **body), actor.events(RESPONSES, **body)[-1]["response"]]:
        (item,) = Response.model_validate(reply).output
        assert (item.type, item.arguments) == ("tool_search_call", {"note": "post"})


def test_chats_older_functions_go_there_and_back(actor):
    actor.will_say(markup("ship", zip=1))
    fields = {"functions": [{"name": "ship", "parameters": PARCEL}]}
    (choice,) = actor.chat(
        user("Hi"), NO_THINKING, function_call={"name": "ship"}, **fields
    ).choices
    assert (choice.finish_reason, choice.message.tool_calls) == ("function_call", None)
    assert choice.message.function_call.to_dict() == {"name": "ship", "arguments": '{"zip":"1"}'}
    custom = {"type": "custom", "custom": {"name": "note", "input": "Sent"}}
    history = [
        choice.message.to_dict(),
        {"role": "function", "name": "ship", "content": "sent"},
        {"role": "assistant", "refusal": "I cannot.", "tool_calls": [custom]},
    ]
    prompt = actor.render(messages=history, **fields)
    assert markup("ship", zip=1) in prompt and "I cannot." + markup("note", input="Sent") in prompt


def test_a_broken_call_keeps_its_data_on_every_protocol(actor):
    actor.will_say("<tool_call>ship<param_key>zip</param_key><param_value>101")
    reply = actor.post(MESSAGES, messages=user("Hi"), tools=[{"name": "ship"}])
    assert reply["content"][0]["input"] == {"arguments": '{"zip":101'}
    actor.will_say(markup("patch", path="a", text="b"))
    custom = [{"type": "custom", "name": "patch"}]
    reply = actor.post(RESPONSES, input="Hi", tools=custom, **NO_THINKING)
    assert json.loads(reply["output"][0]["input"]) == {"path": "a", "text": "b"}
    actor.will_say(markup("patch", input="abc"))
    for limit in range(1, actor.count(markup("patch", input="abc"))):
        reply = actor.post(RESPONSES, input="Hi", tools=custom, max_tokens=limit, **NO_THINKING)
        assert "abc".startswith(reply["output"][0].get("input", ""))


SEARCH = {"type": "web_search"}
REFUSED = [
    (CHAT, "audio", {"voice": "alloy"}),
    (CHAT, "modalities", ["text", "audio"]),
    (CHAT, "moderation", {"model": "m"}),
    (CHAT, "web_search_options", {}),
    (CHAT, "samplers", ["temprature"]),
    (CHAT, "grammar_lazy", True),
    (CHAT, "bad_words", ["a"]),
    (CHAT, "documents", [{"text": "a"}]),
    (CHAT, "echo", True),
    (CHAT, "tools", [{"type": "web_search"}]),
    ("/v1/completions", "prompt_logprobs", 0),
    ("/v1/completions", "suffix", "a"),
    ("/v1/completions", "best_of", 2),
    ("/completion", "lora", [{"id": 0, "scale": 1}]),
    (RESPONSES, "prompt", {"id": "p"}),
    (RESPONSES, "background", True),
    (RESPONSES, "conversation", "c"),
    (RESPONSES, "previous_response_id", "r"),
    (RESPONSES, "context_management", [{"type": "compaction"}]),
    (RESPONSES, "top_logprobs", 2),
    (RESPONSES, "include", ["message.output_text.logprobs"]),
    (RESPONSES, "reasoning", {"effort": "hihg"}),
    (RESPONSES, "tools", [{"type": "shell"}]),
    (RESPONSES, "tools", [{"type": "apply_patch"}]),
    (RESPONSES, "tool_choice", SEARCH),
    (RESPONSES, "tool_choice", {"type": "allowed_tools", "mode": "required", "tools": [SEARCH]}),
    (RESPONSES, "input", [{"type": "compaction_trigger"}]),
    (MESSAGES, "mcp_servers", [{"name": "a"}]),
    (MESSAGES, "container", "c"),
    (MESSAGES, "compaction", {"type": "summarize"}),
    (MESSAGES, "thread", {"type": "create"}),
    (MESSAGES, "context_management", {"edits": [{"type": "compact_20260112"}]}),
    (MESSAGES, "tools", [{"type": "bash_20250124", "name": "bash"}]),
    (MESSAGES, "tool_choice", {"type": "tool", "name": "web_search"}),
]
BODY = {"messages": user("Hi"), "input": "Hi", "prompt": "Hi", "max_tokens": 1}


@pytest.mark.parametrize("path, field, value", REFUSED)
def test_what_cannot_be_followed_is_refused_by_name(actor, path, field, value):
    error = actor.post(path, status=400, **BODY | {field: value})["error"]
    assert error["message"].startswith(field)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES, "/v1/completions", "/completion"])
def test_a_field_that_is_off_or_that_nobody_defines_is_no_error(actor, path):
    off = {"lora": [], "grammar_lazy": False, "t_max_predict_ms": -1, "modalities": ["text"]}
    off |= {"samplers": ["tfs_z", "top_k"], "tfs_z": 1, "top_logprobs": 0, "colour": "red"}
    off["context_management"] = {"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]}
    actor.will_say("Hello")
    assert actor.post(path, **BODY, **off)["model"]


# Fields that cannot change the answer: they concern billing, caching, storage or speed, or a
# feature that is refused through another field.
WITHOUT_BEARING = """access_programs background_options betas billing_policy cache_control
diagnostics
fallback_credit_token fallbacks image inference_geo max_tool_calls metadata model prediction
prompt_cache_key prompt_cache_options prompt_cache_retention resumption safety_identifier
server_timeout_minutes service_tier speed storage_routing store truncation user user_profile_id
workspace_id"""


def test_every_field_of_the_sdks_is_followed_refused_or_without_bearing(actor):
    schemas = actor.request("GET", "/openapi.json").read().decode()
    known = {field for _, field, _ in REFUSED} | {*WITHOUT_BEARING.split(), "text", "verbosity"}
    for params in [
        chat_create_params.CompletionCreateParamsBase,
        completion_create_params.CompletionCreateParamsBase,
        response_create_params.ResponseCreateParamsBase,
        message_create_params.MessageCreateParamsBase,
    ]:
        fields = typing.get_type_hints(params).keys() - known
        assert {field for field in fields if f'"{field}":{{' not in schemas} == set()


def test_llama_servers_and_vllms_names_are_followed(plain_actor, actor, tmp_path):
    plain_actor.will_say("Hello")
    assert len(plain_actor.post("/completion", **BODY, n_cmpl=2)) == 2
    assert plain_actor.post("/completion", **BODY, logprobs=2)["completion_probabilities"]
    assert plain_actor.post(CHAT, **BODY, n_probs=2)["choices"][0]["logprobs"]["content"]
    with Actor(tmp_path, model=FIXTURES / "llama-tiny/model-f16.gguf") as llama:
        llama.will_say("Hello")
        for add in [True, False]:
            usage = llama.complete("Hi", {"add_special_tokens": add}).usage
            assert usage.prompt_tokens == llama.count("Hi") + add
    actor.will_say("Hm.</think>Hello")
    reply = actor.post(CHAT, messages=user("Hi"), include_reasoning=False)
    assert reply["choices"][0]["message"] == {
        "role": "assistant",
        "content": "Hello",
        "refusal": None,
    }
