"""The chat page and /docs, in headless Chromium."""

import json
import re
import shutil

import pytest
from harness import XING, Actor, Server, wait_until
from playwright.sync_api import expect, sync_playwright

expect.set_options(timeout=60_000)

ATTACKS = [
    "<script>window.hacked = 1</script>",
    '<img src=x onerror="window.hacked = 1">',
    "[a](javascript:window.hacked=1) [b](JaVaScRiPt:alert(1))",
    "[c](data:text/html,x) [d](//x.example)",
    '[e](https://a.example/"onmouseover="window.hacked=1) ![f](https://a.example/leak.png)',
    '```"><svg/onload=window.hacked=1>\n</code></pre><iframe src=/>\n```',
    "| <b>x</b> |\n|---|\n| <style>*{display:none}</style> |",
]


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "these tests need Chromium on the PATH"
        yield playwright.chromium.launch(executable_path=path)


@pytest.fixture
def page(browser):
    """A page that fails its test on a script error or a content security policy violation."""
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"])
    page, problems = context.new_page(), []
    context.route(
        re.compile(r"^https?://(?!127\.0\.0\.1)"), lambda r: (problems.append(r), r.abort())
    )
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
    yield page
    context.close()
    assert problems == []


def visit(page, server, path=""):
    page.goto(server.url.removesuffix("/v1") + path)


def send(page, text):
    """Returns the request that the page makes."""
    page.get_by_label("Message").fill(text)
    with page.expect_request("**/chat/completions") as request:
        page.get_by_label("Message").press("Enter")
    return request.value.post_data_json


def finished_reply(page):
    expect(page.get_by_role("button", name="Send")).to_be_visible()
    return page.locator(".assistant").last


def change_settings(page, **values):
    page.get_by_role("button", name="Settings").click()
    for name, value in values.items():
        page.get_by_label(name.replace("system", "System prompt")).fill(value)
    page.get_by_role("button", name="Done").click()


def test_reasoning_is_folded_and_markdown_is_rendered(page, actor):
    answer = """# Title
Some **bold *and* more**, `a*b*c`, snake_case_name, 2 * 3 * 4 and [a link](https://a.example/x_(y)).

3. three
   - inner
4. four
   ```py
   if a < b:
       pass
   ```

> quoted

| a | b |
|---|---|
| 1 | x \\| y |"""
    actor.will_say(f"Let me see.</think>{answer}")
    visit(page, actor)
    send(page, "Hello")
    reply = finished_reply(page)
    expect(reply.get_by_text("Let me see.")).to_be_hidden()
    reply.get_by_text("Reasoning").click()
    expect(reply.get_by_text("Let me see.")).to_be_visible()
    for selector, texts in {
        "h2": ["Title"],
        "strong": ["bold and more"],
        "em": ["and"],
        "p > code": ["a*b*c"],
        "a[href='https://a.example/x_(y)']": ["a link"],
        "ol[start='3'] > li > p": ["three", "four"],
        "ol ul p": ["inner"],
        "li pre": ["if a < b:\n    pass"],
        "blockquote": ["quoted"],
        "td": ["1", "x | y"],
    }.items():
        assert reply.locator(selector).all_text_contents() == texts
    reply.get_by_role("button", name="Copy").click()
    assert page.evaluate("navigator.clipboard.readText()") == "if a < b:\n    pass"


def test_text_from_the_model_or_the_user_never_becomes_markup(page, actor):
    attack = "\n\n".join(ATTACKS)
    actor.will_say(f"{attack}</think>{attack}")
    visit(page, actor)
    send(page, attack)
    finished_reply(page)
    for _ in range(2):
        expect(page.locator(".answer")).to_contain_text(ATTACKS[1])
        assert page.locator(".user").text_content() == attack
        assert (
            page.locator("#turns :is(script, img, svg, iframe, style, b, [onmouseover])").all()
            == []
        )
        assert {link.evaluate("a => a.origin") for link in page.locator("#turns a").all()} == {
            "https://a.example"
        }
        assert page.evaluate("window.hacked") is None
        page.reload()


def test_any_text_can_be_rendered_and_keeps_its_words(page, actor):
    visit(page, actor)
    lost = page.evaluate(r"""async () => {
        const { renderMarkdown } = await import("./web/markdown.js");
        const pieces = ["\n", "\n", " ", "  ", "- ", "1. ", "> ", "# ", "---", "|", "W"];
        pieces.push("*", "**", "_", "`", "[", "](", "http://");
        let seed = 1;
        const pick = () => pieces[(seed = (seed * 48271) % 2147483647) % pieces.length];
        const texts = Array.from({ length: 3000 }, () => Array.from({ length: 30 }, pick).join(""));
        texts.push(...pieces.map((piece) => `${piece.repeat(20000)}W`));
        const words = (text) => text.split("W").length;
        const shown = (text) => renderMarkdown(text).map((block) => block.textContent).join("");
        return texts.filter((text) => !text.includes("```") && words(shown(text)) !== words(text));
    }""")
    assert lost == []


def test_a_reply_streams_and_can_be_stopped(page, tmp_path):
    with Actor(tmp_path) as actor:
        actor.will_say("</think>" + "More words. " * 3000)
        visit(page, actor)
        send(page, "Go on")
        expect(page.locator(".answer")).to_contain_text("More words.")
        page.get_by_role("button", name="Stop").click()
        expect(finished_reply(page).locator("footer")).to_contain_text("stopped")
        wait_until(lambda: 'finish_reason="abort"' in actor.log())
        actor.will_say("</think>Short.")
        page.get_by_role("button", name="Try again").click()
        expect(page.locator(".answer")).to_have_text(["Short."])


def test_settings_reach_the_request_and_each_reply_shows_its_figures(page, xing):
    visit(page, xing)
    expect(page.get_by_role("status")).to_have_text("tiny")
    change_settings(page, system="Be brief.", top_n_sigma="1.5", max_tokens="20", seed="3")
    page.reload()
    request = send(page, "A question that is long enough to fill a page or two of the cache.")
    assert request["messages"][0] == {"role": "system", "content": "Be brief."}
    assert (request["top_n_sigma"], request["seed"]) == (1.5, 3) and "top_k" not in request
    finished_reply(page)
    assert len(send(page, "And another.")["messages"]) == 4
    figures = r"\d+ tokens at [\d.]+ tok/s[1-9]\d+ of \d+ prompt tokens cached\d+% of \d+ drafts"
    expect(finished_reply(page).locator("footer")).to_contain_text(re.compile(figures))
    page.get_by_role("button", name="New chat").click()
    assert len(send(page, "Afresh.")["messages"]) == 2


def test_what_version_1_of_the_page_stored_still_opens(page, actor):
    turn = {"question": "Why?", "reasoning": "Hm.", "answer": "Because.", "note": "stopped"}
    settings = {"system": "Be brief.", "thinking": "off", "top_k": "7", "seed": ""}
    page.add_init_script(f"""
        sessionStorage.setItem("xingserve.chat.v1", {json.dumps(json.dumps([turn]))});
        localStorage.setItem("xingserve.settings.v1", {json.dumps(json.dumps(settings))});
    """)
    visit(page, actor)
    actor.will_say("Yes.")
    request = send(page, "Really?")
    assert [m["content"] for m in request["messages"]] == [
        "Be brief.",
        "Why?",
        "Because.",
        "Really?",
    ]
    assert (request["top_k"], request["chat_template_kwargs"]) == (7, {"enable_thinking": False})


def test_the_page_asks_for_the_key_and_works_under_a_prefix(page):
    with Server("-m", XING, "--api-key", "sk-page", "--api-prefix", "/llm", "-n", "5") as server:
        visit(page, server, "/llm")
        send(page, "Hello")
        expect(page.locator(".error")).to_contain_text("API key")
        page.get_by_label("API key").fill("sk-page ")
        page.get_by_role("button", name="Done").click()
        page.get_by_role("button", name="Try again").click()
        expect(page.locator("footer")).to_contain_text("tok/s")
        assert "sk-page" not in page.evaluate("JSON.stringify(localStorage)")


def test_nothing_sticks_out_on_a_phone(page, actor):
    page.set_viewport_size({"width": 320, "height": 600})
    actor.will_say(f"</think>{'w' * 200}\n```\n{'w' * 200}\n```\n{'|word' * 30}\n{'|-' * 30}")
    visit(page, actor)
    send(page, "w" * 200)
    expect(finished_reply(page).locator("table")).to_be_visible()
    for part in ["html", "main"]:
        assert page.locator(part).evaluate("part => part.scrollWidth") <= 320


def test_docs_show_the_api_with_no_outside_request(page, xing):
    visit(page, xing, "/docs")
    page.get_by_text("/v1/chat/completions").first.click()
    page.get_by_role("button", name="Try it out").click()
    page.get_by_role("button", name="Execute").click()
    expect(page.locator(".live-responses-table")).to_contain_text("chatcmpl-")
