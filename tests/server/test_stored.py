"""Stored responses, through the OpenAI SDK."""

import json
import time

import openai
import pytest
from harness import FIXTURES, GREEDY, XING, Server, markup, user

RESPONSES = "/v1/responses"
SHORT = {"max_output_tokens": 8, "extra_body": GREEDY}


def respond(sdk, **fields):
    return sdk.responses.create(model="any", **SHORT | fields)


def said(response):
    return response.usage.input_tokens, [item.content[0].text for item in response.output]


def items(response):
    return [item.to_dict() for item in response.output]


@pytest.mark.parametrize("is_streamed", [False, True])
def test_a_linked_turn_is_the_whole_history_sent_again(xing, is_streamed):
    history, previous = [], None
    for question in ["Who are you?", "Why?", "Really?"]:
        history += user(question)
        linked = respond(
            xing.sdk, input=question, previous_response_id=previous, stream=is_streamed
        )
        linked = list(linked)[-1].response if is_streamed else linked
        assert linked.previous_response_id == previous
        assert said(linked) == said(respond(xing.sdk, input=history, store=False))
        assert xing.sdk.responses.retrieve(linked.id).to_dict() == linked.to_dict()
        history, previous = history + items(linked), linked.id


def test_calls_are_linked_and_referenced_but_instructions_are_not_carried(actor):
    tools = [{"type": "function", "name": "ship", "parameters": {"type": "object"}}]
    actor.will_say(f"Hm.</think>At once.{markup('ship', zip='01067')}")
    first = actor.post(RESPONSES, input="Ship it.", tools=tools, instructions="Be brief.")
    assert len(first["output"]) == 3
    call_id = first["output"][-1]["call_id"]
    result = {"type": "function_call_output", "call_id": call_id, "output": "Done."}
    references = [{"type": "item_reference", "id": item["id"]} for item in first["output"]]
    counts = [
        actor.post(f"{RESPONSES}/input_tokens", tools=tools, **body)["input_tokens"]
        for body in [
            {"input": [*user("Ship it."), *first["output"], result]},
            {"input": [*user("Ship it."), *references, result]},
            {"input": [result], "previous_response_id": first["id"]},
        ]
    ]
    assert len(set(counts)) == 1


def test_input_is_listed_in_pages_and_outlives_the_turn_before(xing):
    first = respond(xing.sdk, input=[*user("One"), *user("Two")])
    second = respond(xing.sdk, input="Three", previous_response_id=first.id)
    xing.sdk.responses.delete(first.id)
    listed = list(xing.sdk.responses.input_items.list(second.id, limit=1, order="asc"))
    texts = [item.content[0].text for item in listed]
    assert texts == ["One", "Two", *said(first)[1], "Three"]
    assert list(xing.sdk.responses.input_items.list(second.id)) == listed[::-1]
    again = respond(xing.sdk, input=[{"id": item.id} for item in listed])
    assert said(again) == said(second)


def assert_missing(sdk, response):
    for call in [sdk.responses.retrieve, sdk.responses.delete, sdk.responses.input_items.list]:
        with pytest.raises(openai.NotFoundError, match="expired"):
            call(response.id)
    with pytest.raises(openai.BadRequestError, match="expired") as raised:
        respond(sdk, input="a", previous_response_id=response.id)
    assert raised.value.code == "previous_response_not_found"
    with pytest.raises(openai.BadRequestError, match=r"input\[0\]"):
        respond(sdk, input=[{"type": "item_reference", "id": response.output[0].id}])


def test_what_is_deleted_or_not_stored_is_a_clear_error(xing):
    deleted = respond(xing.sdk, input="a")
    xing.sdk.responses.delete(deleted.id)
    assert_missing(xing.sdk, deleted)
    assert_missing(xing.sdk, respond(xing.sdk, input="a", store=False))


def test_a_store_of_no_size_keeps_nothing():
    with Server("-m", XING, "--responses-size", "0") as server:
        assert_missing(server.sdk, respond(server.sdk, input="a"))


def test_one_key_can_neither_read_nor_push_out_the_responses_of_another():
    with Server("-m", XING, "--api-key", "ann,bob", "--responses-size", "20KB") as server:
        ann, bob = (server.sdk.with_options(api_key=key) for key in ["ann", "bob"])
        kept = respond(ann, input="A secret")
        assert_missing(bob, kept)
        flood = [respond(bob, input="a") for _ in range(20)]
        assert_missing(bob, flood[0])
        assert bob.responses.retrieve(flood[-1].id) and ann.responses.retrieve(kept.id)


def test_with_a_folder_responses_outlive_a_kill(tmp_path):
    flags = ["-m", XING, "--prompt-cache-dir", tmp_path]
    with Server(*flags) as server:
        kept, deleted = (respond(server.sdk, input="Hello") for _ in range(2))
        server.sdk.responses.delete(deleted.id)
        expected = respond(server.sdk, input="More", previous_response_id=kept.id, store=False)
    (file,) = (tmp_path / "responses-v1").iterdir()
    assert file.stat().st_mode & 0o077 == 0
    file.with_name("resp_damaged.json").write_text("{")
    with Server(*flags) as server:
        linked = respond(server.sdk, input="More", previous_response_id=kept.id)
        assert said(linked) == said(expected)
        assert_missing(server.sdk, deleted)


def test_servers_that_share_a_folder_share_responses_and_deletions(tmp_path):
    flags = ["-m", XING, "--prompt-cache-dir", tmp_path]
    with Server(*flags) as one, Server(*flags) as other:
        response = respond(one.sdk, input="Hello")
        assert other.sdk.responses.retrieve(response.id).id == response.id
        one.sdk.responses.delete(response.id)
        assert_missing(other.sdk, response)


def test_a_file_of_version_1_opens_until_it_is_30_days_old(tmp_path):
    record = json.loads((FIXTURES / "response-v1.json").read_text())
    (tmp_path / "responses-v1").mkdir()
    for name, days in [(record["id"], 29), ("resp_old", 31)]:
        aged = record | {"id": name, "created_at": int(time.time()) - days * 86400}
        (tmp_path / f"responses-v1/{name}.json").write_text(json.dumps(aged))
    with Server("-m", XING, "--prompt-cache-dir", tmp_path, "--api-key", "none") as server:
        assert server.sdk.responses.retrieve(record["id"]).to_dict() == record["response"]
        (item,) = server.sdk.responses.input_items.list(record["id"])
        assert item.content[0].text == "Hello"
        assert [path.stem for path in tmp_path.glob("responses-v1/*")] == [record["id"]]
