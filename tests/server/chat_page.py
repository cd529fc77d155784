"""Drives the chat page as a user would."""

from playwright.sync_api import expect

expect.set_options(timeout=30_000)

# Chromium is told that this name is loopback. To a page, it is another machine on plain HTTP.
OTHER_MACHINE = "box.internal"
PHONE = {"viewport": {"width": 320, "height": 600}, "has_touch": True, "is_mobile": True}


def visit(page, server, path="", host="127.0.0.1"):
    page.goto(f"http://{host}:{server.port}{path}")
    return page


def box(page):
    return page.get_by_label("Message", exact=True)


def button(scope, name):
    return scope.get_by_role("button", name=name, exact=True)


def request_of(page, act):
    with page.expect_request("**/chat/completions") as request:
        act()
    return request.value.post_data_json


def send(page, text):
    """Returns the request that the page makes."""
    box(page).fill(text)
    return request_of(page, button(page, "Send").click)


def finished_reply(page):
    expect(button(page, "Send")).to_be_visible()
    return page.locator(".assistant").last


def exchange(page, actor, question, answer):
    """Returns the texts of the messages that were sent."""
    actor.will_say(f"</think>{answer}")
    request = send(page, question)
    finished_reply(page)
    return contents(request)


def contents(request):
    return [message["content"] for message in request["messages"]]


def expect_chat(page, *texts):
    expect(page.locator(".question, .answer")).to_have_text(list(texts))


def change_settings(page, **values):
    button(page, "Settings").click()
    for name, value in values.items():
        page.get_by_label(name.replace("system", "System prompt")).fill(value)
    button(page, "Done").click()


def feed_by_hand(page):
    """Replaces the server's streams, so that `feed` can stop at any point of an answer."""
    page.evaluate("""() => {
        const real = fetch;
        window.fetch = (path, options) => {
            if (!path.endsWith("chat/completions")) return real(path, options);
            const start = (stream) => {
                const encoder = new TextEncoder();
                window.feed = (data) => stream.enqueue(encoder.encode(`data: ${data}\\n\\n`));
                options.signal.onabort = () => stream.error();
            };
            return Promise.resolve(new Response(new ReadableStream({ start })));
        };
    }""")
    box(page).fill("Go on")
    button(page, "Send").click()


def feed(page, text=None, **fields):
    chunk = {"choices": [{"delta": {"content": text}}]} | fields
    page.evaluate("chunk => feed(JSON.stringify(chunk))", chunk)
    page.evaluate("new Promise(drawn => requestAnimationFrame(() => requestAnimationFrame(drawn)))")
