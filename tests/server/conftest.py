import re
import shutil

import pytest
from chat_page import OTHER_MACHINE
from harness import XING, Actor, Server
from playwright.sync_api import sync_playwright


@pytest.fixture(scope="session")
def xing():
    """The tiny Xing4.0, always drafting two tokens."""
    flags = ["-c", "8192", "--spec-draft-n-min", "2", "--spec-draft-n-max", "2", "-a", "tiny"]
    with Server("-m", XING, *flags) as server:
        yield server


@pytest.fixture(scope="session")
def actor(tmp_path_factory):
    with Actor(tmp_path_factory.mktemp("actor"), "-c", "32768") as server:
        yield server


@pytest.fixture(scope="session")
def plain_actor(tmp_path_factory):
    """A scripted model with no think or call tokens, whose template has no tools and rejects a
    system message in mid-conversation."""
    folder = tmp_path_factory.mktemp("plain")
    (folder / "template").write_text(
        "{% for m in messages %}"
        "{% if m.role == 'system' and not loop.first %}{{ raise_exception('too late') }}{% endif %}"
        "[{{ m.role }}]{{ m.content }}[end]"
        "{% endfor %}[assistant]{{ '\\n' }}"
    )
    flags = ["--chat-template-file", folder / "template", "-c", "32768"]
    with Actor(folder, *flags, model=XING.with_name("llama-tiny")) as server:
        yield server


@pytest.fixture(scope="module")
def browser():
    with sync_playwright() as playwright:
        path = shutil.which("chromium")
        assert path, "these tests need Chromium on the PATH"
        flags = [f"--host-resolver-rules=MAP {OTHER_MACHINE} 127.0.0.1", "--no-proxy-server"]
        yield playwright.chromium.launch(executable_path=path, args=flags)


@pytest.fixture
def page(browser, request):
    """A page that fails its test on a script error, an outside request or a breach of its security
    policy. So do the other tabs of its context."""
    options = getattr(request, "param", {})
    context = browser.new_context(permissions=["clipboard-read", "clipboard-write"], **options)
    problems, outside = [], re.compile(rf"^https?://(?!127\.0\.0\.1|{OTHER_MACHINE})")
    context.route(outside, lambda route: (problems.append(route), route.abort()))
    context.on("weberror", lambda event: problems.append(event.error.stack))
    context.on("console", lambda line: "Policy" in line.text and problems.append(line.text))
    yield context.new_page()
    context.close()
    assert problems == []
