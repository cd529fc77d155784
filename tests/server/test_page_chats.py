"""The chat page keeps what was typed and answered, in headless Chromium."""

import json

import pytest
from chat_page import (
    box,
    button,
    contents,
    exchange,
    expect_chat,
    feed,
    feed_by_hand,
    finished_reply,
    request_of,
    send,
    visit,
)
from harness import FIXTURES, XING, Actor, Server
from playwright.sync_api import expect

EXPORT = FIXTURES / "chats-v1.json"


def titles(page):
    return page.locator("#chats .title")


def upload(page, chooser, name, data):
    with page.expect_file_chooser() as choice:
        button(page, chooser).click()
    choice.value.set_files({"name": name, "mimeType": "", "buffer": data})


def test_chats_and_drafts_outlive_a_new_chat_a_reload_and_the_tab(page, actor):
    exchange(visit(page, actor), actor, "First", "One")
    box(page).fill("Unsent")
    button(page, "New chat").click()
    expect(box(page)).to_be_empty()
    assert exchange(page, actor, "Second", "Two") == ["Second"]
    box(page).fill("Also unsent")
    page.reload()
    expect(box(page)).to_have_value("Also unsent")
    page.close()
    page = visit(page.context.new_page(), actor)
    expect_chat(page, "Second", "Two")
    expect(box(page)).to_have_value("Also unsent")
    button(page, "First").click()
    expect_chat(page, "First", "One")
    expect(box(page)).to_have_value("Unsent")


def test_an_answer_goes_on_behind_another_chat_and_a_reload_keeps_its_start(page, actor):
    feed_by_hand(visit(page, actor))
    feed(page, "One")
    button(page, "New chat").click()
    feed(page, " two")
    button(page, "Go on").click()
    expect_chat(page, "Go on", "One two")
    page.reload()
    expect_chat(page, "Go on", "One two")
    expect(finished_reply(page)).to_contain_text("unfinished")


def test_chats_are_searched_renamed_deleted_and_brought_back(page, actor):
    exchange(visit(page, actor), actor, "First", "About Zebras")
    button(page, "New chat").click()
    exchange(page, actor, "Second", "Two")
    page.get_by_label("Search chats").fill("zebra")
    expect(titles(page)).to_have_text(["First"])
    button(page, "Rename").click()
    page.keyboard.type("Stripes\n")
    expect(button(page, "Stripes")).to_be_focused()
    button(page, "Delete").click()
    expect(titles(page)).to_have_count(0)
    page.keyboard.press("Enter")
    expect_chat(page, "First", "About Zebras")
    page.reload()
    expect(titles(page)).to_have_text(["Second", "Stripes"])
    button(page, "Delete").last.click()
    page.reload()
    expect(titles(page)).to_have_text(["Second"])


def test_an_export_of_version_1_is_imported_once_and_exported_whole(page, actor):
    visit(page, actor)
    circle = EXPORT.read_bytes().replace(b'"parent": ""', b'"parent": "b"')
    for data, cause in [(b"[]", "not in the format"), (circle, "damaged")]:
        upload(page, "Import", "a.json", data)
        expect(page.locator("#notices")).to_contain_text(cause)
    for start in [b"", b"\xef\xbb\xbf"]:
        upload(page, "Import", "a.json", start + EXPORT.read_bytes())
        expect(page.locator("#notices")).to_contain_text("Imported 1 chat.")
    with page.expect_download() as download:
        button(page, "Export all").click()
    assert json.loads(download.value.path().read_text()) == json.loads(EXPORT.read_text())


def test_a_database_and_a_draft_of_version_1_open(page, actor):
    visit(page, actor, "/health").evaluate(
        """async ({ messages, ...chat }) => {
            const opening = indexedDB.open("xingserve", 1);
            opening.onupgradeneeded = () => {
                const make = (name, keyPath) => opening.result.createObjectStore(name, { keyPath });
                make("chats", "id").put(chat);
                const store = make("messages", ["chat", "id"]);
                for (const message of messages) store.put(message);
                make("renders", ["chat", "id"]);
            };
            await new Promise((resolve) => { opening.onsuccess = resolve });
            localStorage["xingserve.draft.v1/sky/closed"] = '{"text":"And at night?","files":[]}';
        }""",
        *json.loads(EXPORT.read_text())["chats"],
    )
    expect(box(visit(page, actor, "/#sky"))).to_have_value("And at night?")
    expect(page.locator(".answer")).to_have_text(["Air scatters blue light."])
    button(page, "Previous version").click()
    expect(page.locator(".answer")).to_have_text(["Because"])


def test_what_the_first_release_stored_opens_whole(page, actor):
    turns = [
        {"question": "Why?", "reasoning": "Hm.", "answer": "Because.", "note": "stopped"},
        {"question": "Sure?", "reasoning": "", "answer": "", "error": "it broke"},
    ]
    settings = {"system": "Be brief.", "thinking": "off", "top_k": "7", "seed": ""}
    visit(page, actor, "/health").evaluate(
        """([turns, settings]) => {
            sessionStorage["xingserve.chat.v1"] = JSON.stringify(turns);
            localStorage["xingserve.settings.v1"] = JSON.stringify(settings);
        }""",
        [turns, settings],
    )
    expect(titles(visit(page, actor))).to_have_text(["Why?"])
    page.reload()
    expect(titles(page)).to_have_text(["Why?"])
    expect(page.locator(".assistant")).to_contain_text(["stopped", "it broke"])
    request = send(page, "Really?")
    assert contents(request) == ["Be brief.", "Why?", "Because.", "Sure?\n\nReally?"]
    assert request["messages"][2]["reasoning_content"] == "Hm."
    assert (request["top_k"], request["chat_template_kwargs"]) == (7, {"enable_thinking": False})


def test_every_version_of_a_message_stays_within_reach(page, actor):
    exchange(visit(page, actor), actor, "Question", "One")
    exchange(page, actor, "More", "Two")
    actor.will_say("</think>Three")
    button(page, "Edit").first.click()
    page.get_by_label("Edited text").fill("Better")
    page.reload()
    assert contents(request_of(page, button(page, "Save").click)) == ["Better"]
    expect_chat(page, "Better", "Three")
    button(finished_reply(page), "Edit").click()
    page.get_by_label("Edited text").fill("Mine")
    button(page, "Save").click()
    assert exchange(page, actor, "Next", "Four") == ["Better", "Mine", "Next"]
    button(page, "Previous version").first.click()
    expect_chat(page, "Question", "One", "More", "Two")
    expect(button(page, "Previous version")).to_be_focused()


def test_a_server_that_is_down_costs_neither_an_answer_nor_a_question(page, tmp_path):
    with Actor(tmp_path) as actor:
        exchange(visit(page, actor), actor, "Hello", "Good")
    button(finished_reply(page), "Try again").click()
    expect(page.locator("#notices")).to_contain_text("No new answer came")
    expect_chat(page, "Hello", "Good")
    send(page, "My name is Ada.")
    expect(finished_reply(page)).to_contain_text("cannot be reached")
    with Actor(tmp_path, port=actor.port) as actor:
        expect(page.get_by_role("status")).to_have_text("xing4_0-tiny")
        sent = exchange(page, actor, "What is my name?", "Ada")
        assert sent == ["Hello", "Good", "My name is Ada.\n\nWhat is my name?"]


def test_a_full_context_keeps_the_text_and_offers_two_ways_on(page, tmp_path):
    with Actor(tmp_path, "-c", "256") as actor:
        filler = next(t for n in range(1, 99) if actor.count(t := "word " * n + "end") > 130)
        exchange(visit(page, actor), actor, filler, "One")
        expect(page.locator("#context")).to_contain_text("of 256 tokens")
        assert page.locator("meter").evaluate("meter => meter.value") > 0.5
        send(page, filler + "?")
        expect(page.locator("#notices")).to_contain_text("context of 256 tokens")
        expect(box(page)).to_have_value(filler + "?")
        request = request_of(page, button(page, "Leave out the oldest turns").click)
        assert contents(request) == [filler + "?"]
        expect_chat(page, filler, "One", filler + "?", "One")
        expect(page.locator(".left-out")).to_have_count(2)
        send(page, filler * 2)
        button(page, "Move it to a new chat").click()
        expect_chat(page)
        button(page, "Send").click()
        expect(page.locator("#notices")).to_contain_text("Shorten it")
        expect(box(page)).to_have_value(filler * 2)
        expect(titles(page)).to_have_count(1)


def test_two_tabs_keep_each_others_messages_and_drafts(page, actor):
    exchange(visit(page, actor), actor, "First", "One")
    box(page).fill("Left")
    other = visit(page.context.new_page(), actor)
    exchange(other, actor, "Second", "Two")
    box(other).fill("Right")
    for tab, draft in [(page, "Left"), (other, "Right")] * 2:
        expect_chat(tab, "First", "One", "Second", "Two")
        expect(box(tab)).to_have_value(draft)
        tab.reload()
    button(page, "Delete").click()
    expect_chat(other)
    expect(box(other)).to_have_value("Right")


@pytest.mark.parametrize(
    "script, cause",
    [
        (
            """const full = new DOMException("", "QuotaExceededError");
            IDBObjectStore.prototype.put = () => { throw full }""",
            "is full",
        ),
        (
            """for (const name of ["indexedDB", "localStorage", "sessionStorage"])
                Object.defineProperty(window, name, { get() { throw new DOMException() } })""",
            "cannot be used",
        ),
    ],
)
def test_storage_that_fails_is_reported_and_the_chat_goes_on(page, actor, script, cause):
    page.add_init_script(script)
    exchange(visit(page, actor), actor, "First", "One")
    assert exchange(page, actor, "Second", "Two") == ["First", "One", "Second"]
    expect(page.locator("#notices")).to_contain_text(cause)


def test_a_message_that_could_not_be_saved_does_not_hide_those_before_it(page, actor):
    page.add_init_script("""const put = IDBObjectStore.prototype.put;
        IDBObjectStore.prototype.put = function (record) {
            if (record.text === "Huge") throw new DOMException("", "QuotaExceededError");
            return put.call(this, record);
        }""")
    exchange(visit(page, actor), actor, "First", "One")
    exchange(page, actor, "Huge", "Two")
    expect(page.locator(".answer p")).to_have_text(["One", "Two"])
    page.reload()
    expect_chat(page, "First", "One", "Two")


def test_a_text_file_is_attached_however_it_was_saved(page, actor):
    visit(page, actor)
    for data, cause in [(b"\x89PNG\0", "not text"), (b"a" * 2**21, "larger than 1 MiB")]:
        upload(page, "Attach a text file", "bad", data)
        expect(page.locator("#notices")).to_contain_text(cause)
    for count, encoding in enumerate(["utf-8-sig", "utf-16"], 1):
        upload(page, "Attach a text file", "a.txt", "北京\r\né".encode(encoding))
        expect(button(page, "Remove a.txt")).to_have_count(count)
    page.reload()
    expect(button(page, "Remove a.txt")).to_have_count(2)
    file = '<file name="a.txt">\n北京\né\n</file>\n\n'
    assert exchange(page, actor, "Read it", "Yes") == [file * 2 + "Read it"]


def test_a_chat_remembers_its_model(page, tmp_path):
    for name, target in {"a": XING, "b": XING, "bert": FIXTURES / "encoders/bert"}.items():
        (tmp_path / name).symlink_to(target)
    with Server("--models-dir", tmp_path, "-n", "3") as server:
        picker = visit(page, server).get_by_role("combobox", name="Model")
        expect(picker.locator("option")).to_have_text(["a", "b"])
        for model in "ba":
            button(page, "New chat").click()
            picker.select_option(model)
            assert send(page, f"To {model}")["model"] == model
            finished_reply(page)
        page.reload()
        button(page, "To b").click()
        expect(picker).to_have_value("b")
        expect(page.locator("#context")).to_be_visible()
