"""Mocks on loopback of the Hugging Face hub, its store of large files, and proxies."""

import contextlib
import hashlib
import json
import select
import socket
import threading
from collections import defaultdict, namedtuple
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from socketserver import StreamRequestHandler, ThreadingTCPServer
from urllib.parse import quote, unquote

Seen = namedtuple("Seen", "stage name start authorization")
STALL, HANG_UP = "stall", "hang up"


def sha256(data):
    return hashlib.sha256(data).hexdigest()


@contextlib.contextmanager
def running(server):
    with server:
        threading.Thread(target=server.serve_forever, args=[0.02]).start()
        try:
            yield server
        finally:
            server.shutdown()


class Host(ThreadingHTTPServer):
    def __init__(self, hub=None):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url, self.hub, self.seen = f"http://127.0.0.1:{self.server_port}", hub or self, []
        # If this is a URL, every request gets a 308 redirect to it.
        self.moved_to = None


class Hub(Host):
    """Serves owner/repo. A request's stage is `list`, `tree`, `head`, `resolve` or `store`."""

    def __init__(self):
        super().__init__()
        self.files, self.commit, self.store = {}, "c0ffee", self
        # For each stage, what its next requests get: STALL, HANG_UP, or a status and headers.
        self.faults = defaultdict(list)
        self.wanted_authorization, self.refusal = None, 401
        self.claimed_sizes, self.corruptions = {}, 0
        self.has_siblings = self.has_ranges = self.has_metadata = True
        self.breaks_off_after = None
        self.resumes = threading.Event()
        self.resumes.set()

    def downloads(self):
        return [(seen.name, seen.start) for seen in self.store.seen if seen.stage == "store"]


class Handler(BaseHTTPRequestHandler):
    def reply(self, status, body=b"", **headers):
        self.send_response(status)
        for name, value in ({"content_length": len(body)} | headers).items():
            if value is not None:
                self.send_header(name.replace("_", "-"), str(value))
        with contextlib.suppress(ConnectionError):
            self.end_headers()
            if self.command == "GET":
                self.wfile.write(body)

    def do_GET(self):
        hub, (path, _, query) = self.server.hub, self.path.partition("?")
        name = unquote(path.split("/", 5)[-1])
        stage = {
            "/api/models/owner/repo/revision/main": "list",
            f"/api/models/owner/repo/tree/{hub.commit}": "tree",
            f"/owner/repo/resolve/{hub.commit}/{quote(name)}": "resolve",
            f"/a/b/c/d/{quote(name)}": "store",
        }.get(path)
        stage = "head" if (stage, self.command) == ("resolve", "HEAD") else stage
        start = int(self.headers.get("Range", "bytes=0-")[6:-1])
        authorization = self.headers["Authorization"]
        self.server.seen.append(Seen(stage, name, start, authorization))
        if self.server.moved_to:
            self.reply(308, location=self.server.moved_to + self.path)
        elif stage is None:
            self.reply(404)
        elif stage != "store" and hub.wanted_authorization not in (None, authorization):
            self.reply(hub.refusal)
        elif hub.faults[stage]:
            self.fail(hub.faults[stage].pop(0))
        elif stage == "list":
            siblings = [{"rfilename": name} for name in hub.files] if hub.has_siblings else None
            self.reply(200, json.dumps({"sha": hub.commit, "siblings": siblings}).encode())
        elif stage == "tree":
            self.send_page(list(hub.files), int(query.partition("cursor=")[2] or 0), path)
        elif stage == "store" or not hub.has_metadata:
            self.send_file(hub, hub.files[name], start, hub.claimed_sizes.get(name))
        else:
            self.reply(
                302,
                location=f"{hub.store.url}/a/b/c/d/{quote(name)}?Signature=signed-secret",
                x_linked_etag=f'"{sha256(hub.files[name])}"',
                x_linked_size=hub.claimed_sizes.get(name, len(hub.files[name])),
            )

    do_HEAD = do_GET

    def fail(self, fault):
        if fault == STALL:
            self.rfile.read()
        elif fault != HANG_UP:
            self.reply(fault[0], **fault[1])

    def send_page(self, names, cursor, path):
        entries = [{"type": "directory", "path": "x.gguf"}, {"type": "file", "path": names[cursor]}]
        link = f'<{self.server.url}{path}?recursive=true&cursor={cursor + 1}>; rel="next"'
        self.reply(200, json.dumps(entries).encode(), link=link if names[cursor + 1 :] else None)

    def send_file(self, hub, data, start, claimed_size):
        if hub.corruptions:
            hub.corruptions, data = hub.corruptions - 1, data[:-4] + b"junk"
        if start:
            hub.resumes.wait(60)
        start = start if hub.has_ranges else 0
        self.reply(
            206 if start else 200,
            data[start:][: hub.breaks_off_after],
            content_length=(claimed_size or len(data)) - start if hub.has_metadata else None,
            content_range=f"bytes {start}-{len(data) - 1}/{len(data)}" if start else None,
        )

    def log_message(self, *_):
        pass


class Proxy(ThreadingTCPServer):
    """Speaks SOCKS5 and HTTP's CONNECT. Whatever host is asked for, it connects to loopback."""

    daemon_threads = True

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Tunnel)
        self.address, self.seen = f"127.0.0.1:{self.server_address[1]}", set()


class Tunnel(StreamRequestHandler):
    def handle(self):
        read = self.rfile.read
        if read(1) == b"\5":
            read(read(1)[0])
            self.wfile.write(b"\5\0")
            is_named = read(4)[3] == 3
            host = read(read(1)[0]).decode() if is_named else socket.inet_ntoa(read(4))
            protocol, port, granted = "socks", int.from_bytes(read(2)), b"\5\0\0\1" + bytes(6)
        else:
            host, port = self.rfile.readline().decode().split()[1].split(":")
            while self.rfile.readline().strip():
                pass
            protocol, granted = "http", b"HTTP/1.1 200 OK\r\n\r\n"
        self.server.seen.add((protocol, host))
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)) as far:
            self.wfile.write(granted)
            other = {far: self.connection, self.connection: far}
            while data := (source := select.select(list(other), [], [])[0][0]).recv(1 << 16):
                other[source].sendall(data)
