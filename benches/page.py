#!/usr/bin/env python3
"""How smooth the chat page stays with 200 turns and a fast answer of 20,000 tokens, in Chromium.

    page.py target/release/xingserve

The server renders the Markdown. The stream is made up inside the browser, at 1,000 tokens a second.
"""

import json
import shutil
import sys
import time
from pathlib import Path

from playwright.sync_api import Page, sync_playwright
from race import serve

TURNS, TOKENS = 200, 20_000
CODE = "def add(a, b):\n    return a + b  # the sum\n"
MIXED = (
    "## A heading\n\n" + "Some **bold** words, `code` and $x^2$, in a sentence. " * 4 + "\n\n"
    f"- one\n- two\n\n```py\n{CODE * 3}```\n\n| a | b |\n|---|---|\n| 1 | 2 |\n\n"
)
ANSWERS = {"mixed": MIXED * 200, "code": "```py\n" + CODE * 2000, "one line": "word " * 16_000}
STREAM = """async (text) => {
    const [real, gaps, encoder] = [fetch, [], new TextEncoder()];
    const start = async (stream) => {
        const say = (data) => stream.enqueue(encoder.encode(`data: ${data}\\n\\n`));
        const began = performance.now();
        for (let sent = 0, last = began; sent * 4 < text.length; ) {
            const now = await new Promise(requestAnimationFrame);
            gaps.push(now - last);
            for (last = now; sent < now - began; sent++) {
                const delta = { content: text.substr(4 * sent, 4) };
                say(JSON.stringify({ choices: [{ delta }] }));
            }
        }
        say("[DONE]");
    };
    let ended;
    window.fetch = async (path, options) => !path.endsWith("completions") ? real(path, options)
        : new Response(new ReadableStream({ start: (stream) => void (ended = start(stream)) }));
    message.value = "Go on";
    send.click();
    await ended;
    window.fetch = real;
    return gaps.sort((a, b) => a - b);
}"""


def long_chat() -> bytes:
    messages = [
        {"id": f"m{n}", "parent": f"m{n - 1}" if n else "", "created": n}
        | ({"role": "assistant", "text": MIXED} if n % 2 else {"role": "user", "text": "Go on"})
        for n in range(2 * TURNS)
    ]
    chat = {"id": "long", "title": "Long", "updated": 0, "model": "", "leaf": "", "leftOut": 0}
    export = {"format": "xingserve.chats.v1", "chats": [chat | {"messages": messages}]}
    return json.dumps(export).encode()


def measure(page: Page, url: str) -> None:
    page.goto(url)
    page.get_by_text("No chats yet").wait_for()
    page.locator("#import-file").set_input_files(
        {"name": "long.json", "mimeType": "application/json", "buffer": long_chat()}
    )
    for name in ["first opening", "reload"]:
        start = time.perf_counter()
        page.reload() if name == "reload" else page.get_by_text("Long").click()
        page.locator("table").nth(TURNS - 1).wait_for()
        print(f"{name}: all {TURNS} answers are rendered in {time.perf_counter() - start:.1f} s")
    for name, answer in ANSWERS.items():
        gaps = page.evaluate(STREAM, answer[: 4 * TOKENS])
        median, p99 = gaps[len(gaps) // 2], gaps[len(gaps) * 99 // 100]
        print(f"{name}: ms between frames: median {median:.0f}, p99 {p99:.0f}, most {gaps[-1]:.0f}")
        page.locator("#send").wait_for()


if __name__ == "__main__":
    model = str(Path(__file__).parents[1] / "tests/fixtures/xing4_0-tiny")
    with serve(sys.argv[1], model, []) as server, sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=shutil.which("chromium"))
        measure(browser.new_page(), server.url)
