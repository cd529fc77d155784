"""The chat page's buttons, keys and settings, in headless Chromium."""

import re

import pytest
from chat_page import (
    PHONE,
    box,
    button,
    change_settings,
    contents,
    expect_chat,
    feed,
    feed_by_hand,
    finished_reply,
    request_of,
    send,
    visit,
)
from harness import XING, Actor, Server, wait_until
from playwright.sync_api import expect


def test_a_reply_streams_and_can_be_stopped(page, tmp_path):
    with Actor(tmp_path) as actor:
        actor.will_say("</think>" + "More words. " * 3000)
        send(visit(page, actor), "Go on")
        expect(page.locator(".answer")).to_contain_text("More words.")
        button(page, "Stop").click()
        expect(finished_reply(page).locator("footer")).to_contain_text("stopped")
        expect(box(page)).to_be_focused()
        wait_until(lambda: 'finish_reason="abort"' in actor.log())
        actor.will_say("</think>Short.")
        button(finished_reply(page), "Try again").click()
        expect_chat(page, "Go on", "Short.")
        expect(finished_reply(page)).to_contain_text("2/2")


def test_a_double_click_is_one_action(page, actor):
    feed_by_hand(visit(page, actor))
    feed(page, "One")
    box(page).fill("Draft")
    button(page, "Stop").dblclick()
    finished_reply(page)
    expect(box(page)).to_have_value("Draft")
    button(page, "Send").dblclick()
    feed(page, "Two")
    expect_chat(page, "Go on", "One", "Draft", "Two")
    expect(button(page, "Stop")).to_be_visible()


def test_enter_does_not_send_while_an_input_method_is_composing(page, actor):
    box(visit(page, actor)).focus()
    keys = page.context.new_cdp_session(page)
    keys.send("Input.imeSetComposition", {"text": "ni", "selectionStart": 2, "selectionEnd": 2})
    keys.send("Input.dispatchKeyEvent", {"type": "rawKeyDown", "key": "Enter"})
    keys.send("Input.insertText", {"text": "你"})
    expect_chat(page)
    assert contents(request_of(page, lambda: page.keyboard.press("Enter"))) == ["你"]


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_enter_on_a_phone_makes_a_new_line(page, actor):
    box(visit(page, actor)).press_sequentially("a\nb")
    assert contents(request_of(page, button(page, "Send").tap)) == ["a\nb"]


def test_settings_from_two_tabs_reach_the_request_exactly(page, xing):
    other = visit(page.context.new_page(), xing)
    expect(visit(page, xing).get_by_role("status")).to_have_text("tiny")
    change_settings(page, system="Be brief.", temperature="0,7", max_tokens="２０")
    change_settings(other, seed="1234567890123456789")
    page.reload()
    request = send(page, "A question that is long enough to fill a page or two of the cache.")
    assert request["messages"][0] == {"role": "system", "content": "Be brief."}
    sent = [request.get(name) for name in ["temperature", "max_tokens", "seed", "top_k"]]
    assert sent == [0.7, 20, 1234567890123456789, None]
    finished_reply(page)
    assert len(send(page, "And another.")["messages"]) == 4
    figures = r"tokens at [\d.]+ tok/s · [1-9]\d+ of \d+ prompt tokens cached · \d+% of \d+ drafts"
    expect(finished_reply(page).locator("footer")).to_contain_text(re.compile(figures))


def test_a_wrong_setting_is_refused_beside_its_field_and_never_sent(page, actor):
    change_settings(visit(page, actor), top_p="0.5")
    wrong = {"top_p": "15", "max_tokens": "1,000", "seed": "2" * 20, "temperature": "warm"}
    button(page, "Settings").click()
    for name, text in wrong.items():
        page.get_by_label(name).clear()
        page.get_by_label(name).press_sequentially(text)
    page.keyboard.press("Escape")
    for name in wrong:
        expect(page.get_by_label(name)).to_have_accessible_description(re.compile("Enter|most"))
    page.reload()
    request = send(page, "Hello")
    assert [request.get(name) for name in wrong] == [0.5, None, None, None]


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_each_trouble_with_the_key_has_its_own_words_and_a_prefix_works(page):
    with Server("-m", XING, "--api-key", "sk-page", "--api-prefix", "/llm", "-n", "5") as server:
        expect(visit(page, server, "/llm").locator("#notices")).to_contain_text("needs an API key")
        send(page, "Hello")
        field = page.get_by_label("API key")
        for key, words in [("wrong", "refused"), ("密钥", "ASCII"), ("sk-page ", "^$")]:
            field.fill(key)
            expect(field).to_have_accessible_description(re.compile(words))
        button(page, "Done").click()
        button(finished_reply(page), "Try again").click()
        expect(page.locator(".assistant footer")).to_contain_text("tok/s")
        assert "sk-page" not in page.evaluate("JSON.stringify(localStorage)")
    expect(page.locator("#notices")).to_contain_text("cannot be reached")
