"""Crowds of connections, clients that leave, and one server taking over from another."""

import json
import os
import select
import signal
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from http.client import HTTPConnection
from itertools import pairwise
from pathlib import Path

import psutil
import pytest
from harness import BINARY, XING, Actor, Server, refusal, wait_until

HEALTH = b"GET /health HTTP/1.1\r\nHost: localhost\r\n\r\n"
OK = b"HTTP/1.1 200"
DRAINING = "letting running requests finish"


def connect(server, stack, request=b""):
    client = stack.enter_context(socket.create_connection(("127.0.0.1", server.port), timeout=30))
    client.sendall(request)
    return client


@contextmanager
def paused(server):
    """Meanwhile, only the kernel can take a connection, into the listener's backlog."""
    server.process.send_signal(signal.SIGSTOP)
    wait_until(lambda: psutil.Process(server.process.pid).status() == psutil.STATUS_STOPPED)
    try:
        yield
    finally:
        server.process.send_signal(signal.SIGCONT)


@pytest.fixture
def short_of_files(tmp_path):
    command = tmp_path / "limited"
    command.write_text(f'#!/bin/sh\nulimit -n 256\nexec "{BINARY}" "$@"\n')
    command.chmod(0o755)
    with Actor(tmp_path, "--timeout", "0", command=command) as server:
        yield server


def test_idle_connections_give_way_at_the_file_limit_and_a_busy_one_does_not(short_of_files):
    server = short_of_files
    os.mkfifo(server.script)  # the step waits until this is written
    busy = server.request("POST", "/completion", {"prompt": "a", "n_predict": 1, "stream": True})
    with ExitStack() as stack:
        idle = [connect(server, stack, [b"", HEALTH[:9]][i % 2]) for i in range(300)]
        assert connect(server, stack, HEALTH).recv(12) == OK
        assert idle[0].recv(1) == b""
        idle[-2].sendall(HEALTH)
        assert idle[-2].recv(12) == OK
        server.will_say("b")
        assert b'"stop":true' in busy.read()


def test_500_connections_at_once_are_all_held_and_answered(short_of_files):
    with ExitStack() as stack:
        with paused(short_of_files):
            clients = [connect(short_of_files, stack, HEALTH) for _ in range(500)]
        assert {client.recv(12) for client in clients} == {OK}


@pytest.mark.parametrize("words", [3000, 18_000], ids=["15 KB", "90 KB"])
def test_the_work_of_clients_that_have_left_is_dropped(words):
    loops = "{% for a in range(500) %}{% for b in range(500) %}{% endfor %}{% endfor %}"
    body = json.dumps({"messages": [{"role": "user", "content": "word " * words}]})
    with Server("-m", XING, "--chat-template", loops + "{{ messages[0].content }}") as server:

        def cpu_seconds():
            return sum(psutil.Process(server.process.pid).cpu_times()[:2])

        def cost_of(count):
            before = cpu_seconds()
            for _ in range(count):
                assert server.request("POST", "/apply-template", body).status == 200
            return cpu_seconds() - before

        each, before = cost_of(5) / 5, cpu_seconds()
        with paused(server):
            clients = [server.send("POST", "/apply-template", body) for _ in range(400)]
        # When the first is answered, the work for the others is waiting for a thread.
        select.select([client.sock for client in clients], [], [], 60)
        with paused(server):
            for client in clients:
                client.close()
        wait_until(lambda: server.log().count("/apply-template") == 5 + len(clients))
        cost_of(1)
        assert cpu_seconds() - before < each * len(clients) / 2


def test_a_large_reply_is_not_built_on_the_threads_that_serve_connections(tmp_path):
    with Actor(tmp_path) as server:
        server.will_say("a " * 100, cuts=[])
        process = psutil.Process(server.process.pid)
        # Of the runtime's threads, the two that serve connections are started first.
        tasks = sorted(Path(f"/proc/{process.pid}/task").iterdir(), key=lambda t: int(t.name))
        serving = [int(t.name) for t in tasks if "tokio" in (t / "comm").read_text()][:2]

        def cpu_seconds():
            threads = (t.user_time + t.system_time for t in process.threads() if t.id in serving)
            return sum(threads), sum(process.cpu_times()[:2])

        before = cpu_seconds()
        body = {"prompt": "a", "n": 4, "n_predict": 100, "n_probs": 700, "ignore_eos": True}
        assert len(server.request("POST", "/completion", body).read()) > 10e6
        on_serving, in_all = (now - then for now, then in zip(cpu_seconds(), before, strict=True))
        assert len(serving) == 2 and on_serving < in_all / 3


def test_a_shared_port_gets_no_connection_until_the_model_is_ready(tmp_path):
    template = tmp_path / "template"
    os.mkfifo(template)  # loading waits until this is written
    flags = ["-m", XING, "--reuse-port"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd, Server(*flags) as old:
        systemd.bind(str(tmp_path / "notify"))
        env = {"NOTIFY_SOCKET": systemd.getsockname()}
        flags += ["--chat-template-file", template, "-a", "new"]
        with Server(*flags, port=old.port, env=env):
            with template.open("w") as loading:
                assert {old.get("/props")["model_alias"] for _ in range(40)} == {XING.name}
                with pytest.raises(BlockingIOError):
                    systemd.recv(64, socket.MSG_DONTWAIT)
                loading.write("{{ messages[0].content }}")
            systemd.settimeout(60)
            assert systemd.recv(64) == b"READY=1"
            assert {old.get("/props")["model_alias"] for _ in range(40)} == {XING.name, "new"}


def test_a_port_is_shared_only_if_both_servers_ask_for_it(xing):
    assert "in use" in refusal("-m", XING, "--reuse-port", "--port", str(xing.port))
    with Server("-m", XING, "--reuse-port") as sharing:
        assert "in use" in refusal("-m", XING, "--port", str(sharing.port))


def test_a_server_that_hands_over_serves_its_backlog_and_its_open_connections():
    with Server("-m", XING, "--reuse-port") as server, ExitStack() as stack:
        kept, forgotten = server.send("GET", "/health"), connect(server, stack)
        kept.getresponse().read()
        with paused(server):
            backlog = [connect(server, stack, HEALTH) for _ in range(200)]
            server.process.terminate()
        assert {client.recv(12) for client in backlog} == {OK}
        sockets = psutil.Process(server.process.pid).net_connections
        wait_until(lambda: all(s.status != psutil.CONN_LISTEN for s in sockets()))
        kept.request("POST", "/completion", json.dumps({"prompt": [5], "n_predict": 1}))
        reply = kept.getresponse()
        assert (reply.status, reply.getheader("connection")) == (200, "close")
        assert json.load(reply)["tokens_predicted"] == 1
        assert forgotten.recv(1) == b"" and server.process.wait(60) == 0


def test_no_request_fails_through_three_takeovers(tmp_path):
    is_over, answers = threading.Event(), set()

    def client(keeps_alive):
        connection = HTTPConnection("127.0.0.1", old.port, timeout=60)
        while not is_over.is_set():
            connection.request("POST", "/v1/completions", json.dumps({"prompt": "a"}))
            reply = json.load(connection.getresponse())
            answers.add((reply["model"], reply["choices"][0]["text"]))
            if not keeps_alive:
                connection.close()

    def start(name, **options):
        server = stack.enter_context(Actor(tmp_path, "--reuse-port", "-a", name, **options))
        wait_until(lambda: "listening on" in server.log())
        return server

    with ThreadPoolExecutor(8) as pool, ExitStack() as stack:
        stack.callback(is_over.set)
        old = start("a")
        old.will_say(" ok")
        clients = pool.map(client, [False] * 6 + [True] * 2)
        for last, name in pairwise("abcd"):
            wait_until(lambda last=last: (last, " ok") in answers)
            new = start(name, port=old.port)
            old.signal(signal.SIGTERM, DRAINING)
            assert old.process.wait(60) == 0
            old = new
        wait_until(lambda: ("d", " ok") in answers)
        is_over.set()
        list(clients)
    assert answers == {(name, " ok") for name in "abcd"}
