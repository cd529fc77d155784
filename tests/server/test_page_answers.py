"""How the chat page shows an answer, and /docs, in headless Chromium."""

import pytest
from chat_page import (
    OTHER_MACHINE,
    PHONE,
    box,
    button,
    exchange,
    feed,
    feed_by_hand,
    finished_reply,
    send,
    visit,
)
from harness import Actor
from playwright.sync_api import expect

ATTACKS = [
    "<script>window.hacked = 1</script>",
    '<img src=x onerror="window.hacked = 1">',
    "[a](javascript:window.hacked=1) [b](JaVaScRiPt:alert(1))",
    "[c](data:text/html,x) [d](//x.example)",
    '[e](https://a.example/"onmouseover="window.hacked=1) ![f](https://a.example/leak.png)',
    '```"><svg/onload=window.hacked=1>\n</code></pre><iframe src=/>\n```',
    r"$\href{javascript:window.hacked=1}{x}$ $\text{<img src=x>}$",
    "| <b>x</b> |\n|---|\n| <style>*{display:none}</style> |",
]
ANSWER = """# Title
Some **bold *and* more**, `a*b*c`, f(*args, **kwargs) and https://a.example/R_(b).

3. three
\t- inner

4. four
   ```py
   if a < b:

       pass
   ```

> quoted 🦀

    indented

| a | b |
|---|---|
| 1 | `x | y` |

\\[ \\frac{1}{2} \\]

2**3 + 4**2"""


def clipboard(page):
    return page.evaluate("navigator.clipboard.readText()")


def test_reasoning_is_folded_and_markdown_is_rendered_or_raw(page, actor):
    actor.will_say(f"Let me see.</think>{ANSWER}")
    send(visit(page, actor), "Hello")
    reply = finished_reply(page)
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Let me see.")).to_be_visible()
    for selector, texts in {
        "h2": ["Title"],
        "strong": ["bold and more", "3 + 4"],
        "p > code": ["a*b*c"],
        "a[href='https://a.example/R_(b)']": ["https://a.example/R_(b)"],
        "ol[start='3'] > li > p": ["three", "four"],
        "ol ul li": ["inner"],
        "pre:not(.raw)": ["if a < b:\n\n    pass", "indented"],
        "td": ["1", "x | y"],
        "math mfrac": ["12"],
    }.items():
        expect(reply.locator(selector)).to_have_text(texts)
    expect(reply.locator(".keyword").first).to_have_text("if")
    button(reply, "Copy").first.click()
    assert clipboard(page) == "if a < b:\n\n    pass"
    button(reply, "Copy").last.click()
    assert clipboard(page) == ANSWER
    button(reply, "Raw").click()
    expect(reply.get_by_text("2**3 + 4**2")).to_be_visible()


def test_a_stream_ends_up_as_the_whole_text_would_and_never_hides_a_word(page, actor):
    exchange(visit(page, actor), actor, "Hello", ANSWER)
    expect(page.locator(".answer > .plain")).to_be_empty()
    whole = page.locator(".answer").inner_html()
    feed_by_hand(page)
    streamed = page.locator(".answer").last
    for line in ANSWER.splitlines():
        feed(page, line + "\n")
        expect(streamed.locator(".plain")).to_be_empty()
    assert streamed.inner_html() == whole
    feed(page, "\nAnd **more")
    expect(streamed).to_contain_text("And **more")


def test_text_from_the_model_or_the_user_never_becomes_markup(page, actor):
    attack = "\n\n".join(ATTACKS)
    actor.will_say(f"{attack}</think>{attack}")
    send(visit(page, actor), attack)
    finished_reply(page)
    for _ in range(2):
        expect(page.locator(".answer td")).to_contain_text("<style>")
        expect(page.locator(".answer")).to_contain_text(ATTACKS[1])
        assert page.locator(".question").text_content() == attack
        markup = "script, img, svg, iframe, style, b, [onmouseover]"
        assert page.locator(f":is(#turns, #chats) :is({markup})").all() == []
        origins = {link.evaluate("a => a.origin") for link in page.locator("#turns [href]").all()}
        assert origins == {"https://a.example"}
        assert page.evaluate("window.hacked") is None
        page.reload()


def test_rendered_answers_stay_readable_while_the_server_is_down(page, tmp_path):
    with Actor(tmp_path) as actor:
        exchange(visit(page, actor), actor, "Hello", "**Bold**")
        expect(page.locator(".answer strong")).to_have_text("Bold")
        page.reload()
        button(page, "New chat").click()
    button(page, "Hello").click()
    expect(page.locator(".answer strong")).to_have_text("Bold")
    expect(page.get_by_role("status")).to_have_text("offline")


def test_streaming_code_is_copied_as_far_as_it_has_come(page, actor):
    feed_by_hand(visit(page, actor))
    feed(page, "```py\na = 1\nb =")
    button(page.locator("figure"), "Copy").hover()
    page.mouse.down()
    feed(page, " 2\nc")
    expect(page.locator("figure code")).to_contain_text("b = 2")
    page.mouse.up()
    expect(button(page, "Copied")).to_be_visible()
    assert clipboard(page) == "a = 1\nb = 2\nc"


def test_the_page_and_copying_work_on_plain_http_from_another_machine(page, actor):
    exchange(visit(page, actor, host=OTHER_MACHINE), actor, "Hello", "*Hi*")
    assert not page.evaluate("isSecureContext")
    button(finished_reply(page), "Copy").click()
    expect(button(page, "Copied")).to_be_visible()
    assert clipboard(visit(page, actor)) == "*Hi*"


def test_a_copy_that_fails_says_so(page, actor):
    exchange(visit(page, actor), actor, "Hello", "Hi")
    page.evaluate("() => { navigator.clipboard.writeText = () => Promise.reject(new Error()) }")
    button(finished_reply(page), "Copy").click()
    expect(page.locator("#notices")).to_contain_text("copy failed")
    expect(button(page, "Copied")).to_have_count(0)


def test_the_page_shows_progress_and_follows_a_stream_until_the_reader_scrolls_up(page, actor):
    at_end = "(m => m.scrollHeight - m.scrollTop - m.clientHeight < 2)(scroller)"
    feed_by_hand(visit(page, actor))
    feed(page, prompt_progress={"total": 900, "processed": 300})
    expect(page.get_by_role("progressbar")).to_have_attribute("value", "300")
    feed(page, "Line\n\n" * 80)
    expect(page.locator(".answer p:visible")).to_have_count(80)
    box(page).fill("draft\n" * 9)
    feed(page, "Line\n\n" * 20 + "Last")
    expect(page.get_by_text("Last")).to_be_in_viewport()
    page.locator("main").hover()
    page.mouse.wheel(0, -500)
    expect(page.get_by_text("Last")).not_to_be_in_viewport()
    feed(page, "\n\n" + "Line\n\n" * 20)
    expect(page.locator(".answer p:visible")).to_have_count(121)
    assert not page.evaluate(at_end)


@pytest.mark.parametrize("page", [PHONE], indirect=True)
def test_on_a_phone_nothing_sticks_out_and_every_control_fits_a_finger(page, actor):
    wide = f"{'w' * 200}\n```\n{'w' * 200}\n```\n{'|word' * 30}\n{'|-' * 30}\n\n$${'x+' * 60}1$$"
    exchange(visit(page, actor), actor, "w" * 200, wide)
    expect(page.locator("table")).to_be_visible()
    for opener in ["Chats", "Settings", "Done"]:
        for part in ["html", "main"]:
            assert page.locator(part).evaluate("part => part.scrollWidth") <= 320
        for control in page.locator(":is(button, input, select, textarea):visible").all():
            size = control.bounding_box()
            assert min(size["width"], size["height"]) >= 44, control
        button(page, opener).click()


def test_docs_show_the_api_with_no_outside_request(page, xing):
    visit(page, xing, "/docs")
    expect(page.locator(".opblock-tag").first).to_have_text("Chat")
    expect(page.locator(".opblock-summary-description")).to_have_count(
        page.locator(".opblock").count()
    )
    page.get_by_text("/v1/chat/completions").first.click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("chatcmpl-")
