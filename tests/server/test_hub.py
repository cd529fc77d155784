"""Downloads, from a stand-in for the hub on loopback."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from harness import FIXTURES, GGUFS, Server, refusal, wait_until

COMMIT = "c0ffee"
GGUF = (GGUFS / "full-bf16.gguf").read_bytes()


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"content_length": len(body)} | headers).items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def do_GET(self):
        hub = self.server
        name = self.path.split("/", 5)[-1]
        if self.headers["Authorization"] != "Bearer made-up":
            self.reply(401)
        elif self.path == "/api/models/owner/repo/revision/main":
            siblings = [{"rfilename": name} for name in hub.files]
            self.reply(200, json.dumps({"sha": COMMIT, "siblings": siblings}).encode())
        elif self.path.startswith(f"/owner/repo/resolve/{COMMIT}/"):
            etag, size = hashlib.sha256(hub.files[name]).hexdigest(), len(hub.files[name])
            store = f"{hub.url}/a/b/c/d/{name}"
            self.reply(302, location=store, x_linked_etag=f'"{etag}"', x_linked_size=size)
        else:
            start = int(self.headers.get("Range", "bytes=0-")[6:-1])
            hub.downloads.append((name, start))
            if start:
                hub.resumes.wait(60)
            rest = hub.files[name][start:]
            self.reply(206 if start else 200, rest[:1_000_000], content_length=len(rest))

    do_HEAD = do_GET

    def log_message(self, *_):
        pass


@pytest.fixture
def hub(tmp_path):
    """Wants a token, redirects to a store, and breaks off after each megabyte."""
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as hub:
        hub.url, hub.downloads = f"http://127.0.0.1:{hub.server_port}", []
        hub.env = {"HF_ENDPOINT": hub.url, "HF_TOKEN": "made-up", "HF_HOME": str(tmp_path)}
        hub.env |= {"HF_HUB_CACHE": "", "HF_HUB_OFFLINE": "0"}
        hub.resumes = threading.Event()
        hub.resumes.set()
        threading.Thread(target=hub.serve_forever).start()
        yield hub
        hub.shutdown()


def test_a_lone_gguf_is_resumed_cached_and_then_starts_offline(hub, tmp_path):
    hub.files = {"README.md": b"", "sub/x-BF16.gguf": GGUF}
    for _ in range(2):
        with Server("-hf", "owner/repo", env=hub.env) as server:
            assert server.sdk.models.list().data[0].id == "owner/repo"
    assert hub.downloads == [("sub/x-BF16.gguf", start) for start in (0, 1_000_000, 2_000_000)]
    cache = tmp_path / "hub/models--owner--repo"
    assert (cache / "refs/main").read_text() == COMMIT
    link = cache / "snapshots" / COMMIT / "sub/x-BF16.gguf"
    assert link.resolve().name == hashlib.sha256(GGUF).hexdigest() and link.read_bytes() == GGUF

    hub.shutdown()
    hub.server_close()
    with Server("-hf", "owner/repo:bf16", env=hub.env) as server:
        assert "using the cached copy" in server.log()
    assert "cannot reach" in refusal("-hf", "owner/repo:Q8_0", env=hub.env)


def test_health_says_how_far_the_download_has_come(hub):
    hub.files = {"x.gguf": GGUF}
    hub.resumes.clear()
    with Server("-hf", "owner/repo", env=hub.env, wait=False) as server:
        wait_until(lambda: len(hub.downloads) == 2)
        message = server.get("/health")["error"]["message"]
        assert message == f"the model is loading (downloading: {100_000_000 // len(GGUF)}%)"
        hub.resumes.set()
        wait_until(lambda: server.health() == 200)


def test_a_sharded_folder_brings_only_what_is_read(hub):
    hub.files = {path.name: path.read_bytes() for path in (FIXTURES / "llama-tiny").iterdir()}
    with Server("-hf", "owner/repo", env=hub.env) as server:
        assert server.complete("Hello", max_tokens=1).usage.completion_tokens == 1
    unused = hub.files.keys() - {name for name, _ in hub.downloads}
    assert unused == {"expected.safetensors", "model-f16.gguf"}


def test_refusals_say_what_to_do(hub):
    hub.files = {"x-Q8_0.gguf": GGUF, "x-BF16.gguf": GGUF, "../x-Q4_0.gguf": GGUF}
    assert "x-BF16, x-Q8_0" in refusal("-hf", "owner/repo", env=hub.env)
    assert "not a file name" in refusal("-hf", "owner/repo:Q4_0", env=hub.env)
    assert "HF_TOKEN" in refusal("-hf", "owner/repo", env=hub.env | {"HF_TOKEN": "wrong"})
    assert "owner/repo" in refusal("-hf", "repo", env=hub.env)
    assert hub.downloads == []


def test_a_damaged_partial_download_is_not_kept(hub, tmp_path):
    hub.files = {"x.gguf": GGUF}
    blobs = tmp_path / "hub/models--owner--repo/blobs"
    blobs.mkdir(parents=True)
    (blobs / f"{hashlib.sha256(GGUF).hexdigest()}.incomplete").write_bytes(b"junk")
    assert "damaged" in refusal("-hf", "owner/repo", env=hub.env)
    with Server("-hf", "owner/repo", env=hub.env) as server:
        assert server.health() == 200
