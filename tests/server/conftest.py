import pytest
from harness import XING, Actor, Server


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
