"""Reasoning on a vocabulary that has no tokens for the think tags."""

import pytest
from harness import NO_THINKING, XING, Actor, user

TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}[assistant]\n"
    "{% if opens %}<think>{% endif %}{{ '\\n' }}"
)
OPENED = {"chat_template_kwargs": {"opens": True}}


@pytest.fixture(scope="module")
def speller(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("speller"), XING.with_name("llama-tiny")
    with Actor(folder, "--chat-template", TEMPLATE, "-c", "2048", model=model) as server:
        assert server.count("</think>") > 2
        yield server


def ask(server, fields):
    """The reasoning and the answer, which must be the same when streamed."""
    fields = fields | {"temperature": 0, "max_tokens": 200}
    message = server.chat(user("Hi"), fields).choices[0].message.to_dict()
    deltas = [c.choices[0].delta.to_dict() for c in server.chat(user("Hi"), fields, stream=True)]
    whole = [message.get(key, "") for key in ["reasoning_content", "content"]]
    assert whole == [
        "".join(d.get(key, "") for d in deltas) for key in ["reasoning_content", "content"]
    ]
    return tuple(whole)


@pytest.mark.parametrize(
    ("fields", "said", "expected"),
    [
        (OPENED, "Is 1 <</t 2?\n</think>\n\nUse </think>.", ("Is 1 <</t 2?", "Use </think>.")),
        (OPENED, "Never closed </thi", ("Never closed </thi", "")),
        ({}, "\n<think>Hm.</think>Yes", ("Hm.", "Yes")),
        ({}, "<thing> or <think>", ("", "<thing> or <think>")),
        (OPENED | {"reasoning_format": "none"}, "Hm.</think>Yes", ("", "Hm.</think>Yes")),
        (OPENED | {"regex": "[0-9]+"}, "Hm.</think>42", ("Hm.", "42")),
        ({"regex": "[0-9]+"}, "<think>Hm.</think>42", ("Hm.", "42")),
        ({"regex": "<b>"}, "<b>", ("", "<b>")),
    ],
)
def test_the_reasoning_is_split_off(speller, fields, said, expected):
    speller.will_say(said)
    assert ask(speller, fields) == expected


@pytest.mark.parametrize(("fields", "opening"), [(OPENED, ""), ({}, "<think>")])
def test_the_budget_closes_the_reasoning(speller, fields, opening):
    speller.will_say(opening + "1" * 60)
    reasoning, answer = ask(speller, fields | {"reasoning_budget_tokens": 6})
    # The budget's last token is a newline.
    assert reasoning == "1" * 5 and set(answer) == {"1"}


def test_reasoning_that_is_off_is_closed_at_once(speller):
    speller.will_say("<think>" + "1" * 60)
    reasoning, answer = ask(speller, NO_THINKING)
    assert reasoning == "" and set(answer) == {"1"}
