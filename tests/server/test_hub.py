"""Downloads, from a stand-in for the hub on loopback."""

import base64
import fcntl
import json
import os
import re
import shutil
import subprocess
from argparse import Namespace

import gguf
import pytest
import synth_gguf
from harness import BINARY, FIXTURES, GGUFS, Server, refusal, wait_until
from mock_hub import HANG_UP, STALL, Host, Hub, Proxy, running, sha256

GGUF = (GGUFS / "full-bf16.gguf").read_bytes()
OTHER_GGUF = (FIXTURES / "llama-tiny/model-f16.gguf").read_bytes()
FAMILIES = sorted(path.parent.name for path in FIXTURES.glob("*/config.json"))
REPO = ("-hf", "owner/repo")
AT_ONCE = {"retry_after": 0}


@pytest.fixture
def hub(tmp_path):

    with running(Hub()) as hub, running(Host(hub)) as hub.store:
        hub.files = {"x.gguf": GGUF}
        hub.env = {"HF_ENDPOINT": hub.url, "HF_HOME": str(tmp_path), "HOME": str(tmp_path)}
        hub.cache = tmp_path / "hub/models--owner--repo"
        yield hub


@pytest.fixture(autouse=True)
def no_settings_of_the_machine(monkeypatch):
    for name in list(os.environ):
        if name.startswith(("HF_", "HUGGING", "XDG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)


def fetch(hub, *flags, cwd=None, **env):
    """Gets and opens the model, and returns the log."""
    command, env = [BINARY, "inspect", *(flags or REPO)], hub.env | env
    result = subprocess.run(command, env=env, cwd=cwd, capture_output=True, text=True, timeout=120)
    assert result.returncode == 0, result.stderr
    return result.stderr


def folder_of(family):
    return {path.name: path.read_bytes() for path in (FIXTURES / family).iterdir()}


def leave_partial(hub, data):
    (hub.cache / "blobs").mkdir(parents=True)
    (hub.cache / f"blobs/{sha256(GGUF)}.incomplete").write_bytes(data)


def test_a_draft_model_is_downloaded(hub):
    hub.files = {"x.gguf": OTHER_GGUF}
    with Server("-m", FIXTURES / "llama-tiny", "-hfd", "owner/repo", env=hub.env) as server:
        assert "owner/repo with 0 to 3 drafts" in server.log()


def test_a_lone_gguf_is_resumed_cached_and_then_starts_offline(hub):
    name = "sub/x #1 é-BF16.gguf"
    hub.files, hub.breaks_off_after = {"README.md": b"", name: GGUF}, 1_000_000
    for _ in range(2):
        with Server(*REPO, env=hub.env) as server:
            assert server.sdk.models.list().data[0].id == "owner/repo"
    assert hub.downloads() == [(name, start) for start in (0, 1_000_000, 2_000_000)]
    assert (hub.cache / "refs/main").read_text() == hub.commit
    link = hub.cache / "snapshots" / hub.commit / name
    assert link.resolve().name == sha256(GGUF) and link.read_bytes() == GGUF

    hub.shutdown()
    hub.server_close()
    assert "using the cached copy" in fetch(hub, "-hf", "owner/repo:bf16")
    assert "cannot reach" not in fetch(hub, HF_HUB_OFFLINE="1") + fetch(hub, "-m", hub.cache)
    assert "offline, and not in" in refusal("-hf", "owner/repo:Q8_0", "--offline", env=hub.env)


def test_xing4_0s_repository_gives_iq4_nl_unless_another_file_is_cached(hub):
    quants = ["IQ2_M-slim", "iq3_xxs", "iq3_m", "iq4_xs", "IQ4_NL", "q8_0"]
    hub.files = {f"xing4_0-29b-{quant}.gguf": GGUF for quant in quants}
    assert "using xing4_0-29b-IQ4_NL.gguf" in fetch(hub)
    assert hub.downloads() == [("xing4_0-29b-IQ4_NL.gguf", 0)]
    shutil.rmtree(hub.cache)
    fetch(hub, "-hf", "owner/repo:Q8_0")
    hub.commit = "decade"
    assert "using xing4_0-29b-q8_0.gguf" in fetch(hub)
    assert hub.downloads()[1:] == [("xing4_0-29b-q8_0.gguf", 0)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_folder_brings_only_what_is_read_and_its_gguf_can_be_had_too(hub, family):
    hub.files = folder_of(family)
    fetch(hub)
    downloaded = {name for name, _ in hub.downloads()}
    assert not downloaded & {"expected.safetensors", "model-f16.gguf", "README.md"}
    if "model-f16.gguf" in hub.files:
        fetch(hub, "-hf", "owner/repo:F16")


def test_a_split_gguf_is_found_in_a_paginated_listing(hub, tmp_path):
    source = gguf.GGUFReader(FIXTURES / "llama-tiny/model-f16.gguf")
    writer = gguf.GGUFWriter(tmp_path / "x.gguf", "llama", split_max_tensors=8)
    for name, field in source.fields.items():
        if not name.startswith(("GGUF.", "general.architecture")):
            writer.add_key_value(name, field.contents(), *field.types)
    # A real vocabulary makes the header this long.
    writer.add_array("general.tags", [f"tag {number}" for number in range(100_000)])
    for tensor in source.tensors:
        writer.add_tensor(tensor.name, tensor.data)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    shards = {f"F16/{path.name}": path.read_bytes() for path in tmp_path.glob("x-*.gguf")}
    hub.files, hub.has_siblings = {"mmproj-F16.gguf": b"", **shards}, False
    with Server(*REPO, env=hub.env) as server:
        assert server.complete("Hello", max_tokens=1).usage.completion_tokens == 1
    assert len(shards) > 1 and {name for name, _ in hub.downloads()} == shards.keys()


def test_a_second_server_says_that_it_waits_and_the_file_is_downloaded_once(hub):
    hub.breaks_off_after = 2_000_000
    hub.resumes.clear()
    with Server(*REPO, env=hub.env, wait=False) as first:
        wait_until(lambda: len(hub.downloads()) == 2)
        message = first.get("/health")["error"]["message"]
        assert message == f"the model is loading (downloading: {200_000_000 // len(GGUF)}%)"
        with Server(*REPO, env=hub.env, wait=False) as second:
            waiting = "waiting for another process to download x.gguf"
            wait_until(lambda: second.health() and waiting in str(second.get("/health")))
            hub.resumes.set()
            wait_until(lambda: first.health() == second.health() == 200)
            assert waiting in second.log()
    assert len(hub.downloads()) == 2


def test_servers_that_start_together_all_get_a_folder(hub):
    hub.files = folder_of("llama-tiny")
    for _ in range(5):
        command = [BINARY, "inspect", *REPO]
        starts = [subprocess.Popen(command, env=hub.env, stdout=subprocess.DEVNULL) for _ in "abc"]
        assert [start.wait(120) for start in starts] == [0, 0, 0]
        shutil.rmtree(hub.cache)


def test_a_lock_of_huggingface_hub_is_waited_for(hub, tmp_path):
    path = tmp_path / f"hub/.locks/models--owner--repo/{sha256(GGUF)}.lock"
    path.parent.mkdir(parents=True)
    with path.open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        with Server(*REPO, env=hub.env, wait=False) as server:
            wait_until(lambda: "waiting for another process" in server.log())
            (hub.cache / "blobs").mkdir(parents=True)
            (hub.cache / "blobs" / sha256(GGUF)).write_bytes(GGUF)
            fcntl.flock(lock, fcntl.LOCK_UN)
            wait_until(lambda: server.health() == 200)
    assert hub.downloads() == []


@pytest.mark.parametrize("stage", ["list", "tree", "head", "resolve", "store"])
def test_transient_errors_are_retried_at_every_stage(hub, stage):
    hub.has_siblings = False
    hub.faults[stage] = [STALL, HANG_UP, *((status, AT_ONCE) for status in (429, 408, 500, 503))]
    log = fetch(hub, HF_HUB_ETAG_TIMEOUT="1", HF_HUB_DOWNLOAD_TIMEOUT="1")
    assert "429 Too Many Requests; trying again in 0 s" in log and not hub.faults[stage]


def test_the_server_is_waited_for_as_long_as_it_asks_but_not_for_ever(hub):
    hub.faults["head"] = [(429, {"ratelimit": '"resolvers";r=0;t=0'})]
    assert "trying again in 1 s" in fetch(hub)
    shutil.rmtree(hub.cache)
    hub.faults["list"] = [(429, {"retry_after": "Fri, 01 Jan 2100 00:00:00 GMT"})]
    assert "429" in refusal(*REPO, env=hub.env)
    hub.faults["store"] = [(503, AT_ONCE)] * 9
    assert "503" in refusal(*REPO, env=hub.env) and len(hub.faults["store"]) == 1


@pytest.mark.parametrize("obstacle", ["list", "head", "store", "cache", "disk", "model", "gone"])
def test_the_cached_copy_is_served_when_a_new_revision_fails(hub, obstacle):
    fetch(hub)
    hub.commit, hub.files = "decade", {"x.gguf": OTHER_GGUF}
    hub.faults[obstacle] = [(503, AT_ONCE)] * 8
    if obstacle == "cache":
        # Root ignores permissions, so the write has to be blocked in another way.
        (hub.cache / f"blobs/{sha256(OTHER_GGUF)}.incomplete").mkdir()
    elif obstacle == "disk":
        hub.claimed_sizes = {"x.gguf": 10**17}
    elif obstacle == "model":
        hub.files = {"x.gguf": OTHER_GGUF.replace(b"llama", b"mamba")}
    elif obstacle == "gone":
        hub.files = {"README.md": b""}
    with Server(*REPO, env=hub.env) as server:
        assert "using the cached copy" in server.log() and "xing4_0," in server.log()
    assert (hub.cache / "refs/main").read_text() == "c0ffee"


def test_a_mirror_may_redirect_everything_and_the_token_does_not_follow(hub):
    with running(Host(hub)) as mirror:
        mirror.moved_to = hub.url
        fetch(hub, HF_ENDPOINT=mirror.url + "/", HF_TOKEN="made-up")
        shutil.rmtree(hub.cache)
        hub.wanted_authorization = "Bearer made-up"
        env = hub.env | {"HF_ENDPOINT": mirror.url, "HF_TOKEN": "made-up"}
        assert "only to the hub and to HF_ENDPOINT" in refusal(*REPO, env=env)
    assert {seen.authorization for seen in hub.seen + hub.store.seen} == {None}


def test_a_mirror_needs_no_tags_sizes_or_ranges(hub):
    hub.files, hub.has_metadata = folder_of("llama-tiny"), False
    fetch(hub)
    shutil.rmtree(hub.cache)
    hub.files, hub.has_metadata, hub.has_ranges = {"x.gguf": GGUF}, True, False
    leave_partial(hub, GGUF[:1000])
    assert "damaged" not in fetch(hub)


@pytest.mark.parametrize(
    ("source", "status", "is_sent"),
    [
        ("login", None, False),
        ("login", 401, True),
        ("login", 403, False),
        ("login", 404, False),
        ("HF_TOKEN", None, False),
        ("HF_TOKEN", 401, True),
        ("HF_TOKEN", 404, True),
        ("HUGGING_FACE_HUB_TOKEN", 403, True),
    ],
)
def test_a_mirror_gets_a_token_only_once_it_asks(hub, tmp_path, source, status, is_sent):
    (tmp_path / "token").write_text("made-up\n" if source == "login" else "another")
    hub.env[source] = "made-up"
    if status:
        hub.wanted_authorization, hub.refusal = "Bearer made-up", status
    if is_sent or not status:
        fetch(hub)
    else:
        assert "set HF_TOKEN" in refusal(*REPO, env=hub.env)
    first, *rest = [seen.authorization for seen in hub.seen]
    assert first is None and set(rest) <= {"Bearer made-up" if is_sent else None}
    assert not any(seen.authorization for seen in hub.store.seen)


def test_no_secret_reaches_the_log(hub):
    hub.wanted_authorization = "Basic " + base64.b64encode(b"a-secret:b/secret").decode()
    hub.faults["store"], hub.faults["head"] = [HANG_UP, (403, AT_ONCE)], [(503, AT_ONCE)]
    endpoint = hub.url.replace("//", "//a-secret:b%2Fsecret@")
    with running(Proxy()) as proxy:
        proxied = f"http://c-secret:d-secret@{proxy.address}"
        log = fetch(hub, HF_ENDPOINT=endpoint, http_proxy=proxied, RUST_LOG="trace")
    assert not any(seen.authorization for seen in hub.store.seen)
    shutil.rmtree(hub.cache)
    for name, value in [
        ("HF_ENDPOINT", hub.url.replace("//", "//a-secret:1/secret@")),
        ("http_proxy", "ftp://a-secret:b-secret@127.0.0.1"),
        ("HF_TOKEN", "a-secret\nb-secret"),
        ("HF_TOKEN", "a-secret"),
    ]:
        log += refusal(*REPO, env=hub.env | {name: value})
    hub.wanted_authorization = "Bearer a-secret"
    log += fetch(hub, HF_TOKEN="a-secret", RUST_LOG="trace")
    log += refusal("-hf", "https://a-secret:b-secret@127.0.0.1/owner/repo", env=hub.env)
    assert "secret" not in log.replace("test_no_secret", "")


@pytest.mark.parametrize(
    ("variables", "protocol"),
    [
        ({"all_proxy": "socks5://{}", "https_proxy": "http://{}"}, "socks"),
        ({"ALL_PROXY": "socks5://{}", "HTTP_PROXY": "{}"}, "http"),
        ({"http_proxy": "socks5h://{}", "HTTP_PROXY": "{}", "no_proxy": "other"}, "socks"),
        ({"https_proxy": "http://{}"}, None),
        ({"all_proxy": "http://{}", "NO_PROXY": "localhost, 127.0.0.0/8"}, None),
    ],
)
def test_the_proxy_is_chosen_by_scheme_and_resolves_names_itself(hub, variables, protocol):
    with running(Proxy()) as proxy:
        variables = {name: value.format(proxy.address) for name, value in variables.items()}
        fetch(hub, HF_ENDPOINT=hub.url.replace("127.0.0.1", "localhost"), **variables)
    hosts = ["localhost", "127.0.0.1"] if protocol else []
    assert proxy.seen == {(protocol, host) for host in hosts}


@pytest.mark.parametrize(
    ("variables", "place"),
    [
        ({"HF_HOME": "~/x"}, "x/hub"),
        ({"HF_HOME": "$HOME/${DISK}/$UNSET", "DISK": "big"}, "big/$UNSET/hub"),
        ({"HF_HOME": ""}, ".cache/huggingface/hub"),
        ({"HF_HOME": "", "XDG_CACHE_HOME": "~/c"}, "c/huggingface/hub"),
        ({"HF_HUB_CACHE": "~", "HUGGINGFACE_HUB_CACHE": "~/old"}, "."),
        ({"HUGGINGFACE_HUB_CACHE": "~/old"}, "old"),
    ],
)
def test_paths_in_variables_are_expanded(hub, tmp_path, variables, place):
    (tmp_path / "login").write_text("made-up")
    hub.wanted_authorization = "Bearer made-up"
    fetch(hub, cwd=tmp_path, HF_TOKEN_PATH="~/login", **variables)
    assert (tmp_path / place / "models--owner--repo/refs/main").exists()


def test_the_cache_works_without_symbolic_links(hub):
    for hub.commit in ["c0ffee", "decade"]:
        fetch(hub, HF_HUB_DISABLE_SYMLINKS="1")
        assert not (hub.cache / "snapshots" / hub.commit / "x.gguf").is_symlink()
    assert len(hub.downloads()) == 1


@pytest.mark.parametrize("change", [{"model_type": "mamba"}, {"hidden_act": "relu"}])
def test_an_unsupported_config_is_all_that_is_downloaded(hub, change):
    hub.files = folder_of("llama-tiny")
    hub.files["config.json"] = json.dumps(json.loads(hub.files["config.json"]) | change).encode()
    assert f'"{next(iter(change.values()))}" is not supported' in refusal(*REPO, env=hub.env)
    assert hub.downloads() == [("config.json", 0)]


@pytest.mark.parametrize("fault", ["architecture", "pre-tokenizer", "TQ1_0"])
def test_a_gguf_is_refused_by_its_header(hub, tmp_path, fault):
    path = shutil.copyfile(FIXTURES / "deepseek3-tiny/model-f16.gguf", tmp_path / "x.gguf")
    file = gguf.GGUFReader(path, "r+")
    if fault == "TQ1_0":
        file.tensors[-1].field.parts[4][0] = gguf.GGMLQuantizationType.TQ1_0
    else:
        key = "general.architecture" if fault == "architecture" else "tokenizer.ggml.pre"
        file.fields[key].parts[-1][:] = ord("z")
    hub.files, hub.breaks_off_after = {"x.gguf": bytes(file.data)}, 200_000
    assert fault in refusal(*REPO, env=hub.env)
    assert hub.downloads() == [("x.gguf", 0)] and not list((hub.cache / "blobs").iterdir())


def test_a_model_that_cannot_fit_is_refused_with_the_quant_that_would(hub, tmp_path):
    hub.files = {}
    for quant in ["Q8_0", "IQ4_NL", "IQ2_S", "IQ1_S"]:
        name, shape = f"x-{quant}.gguf", {"layers": 8, "arch": "deepseek2", "gain": 1}
        settings = Namespace(output=tmp_path / name, quant=quant.lower(), pure=True, **shape)
        tensors = list(synth_gguf.tensors(settings))
        synth_gguf.write_header(settings, tensors).close()
        # The server reads a little past the header.
        hub.files[name] = settings.output.read_bytes() + bytes(4 << 20)
        hub.claimed_sizes[name] = len(hub.files[name]) + sum(tensor.nbytes for tensor in tensors)

    def refused(kilobytes):
        limited = ["sh", "-c", f'ulimit -d {kilobytes} && exec "$@"', "sh", BINARY, *REPO]
        flags = ["--port", "0", "--device", "cpu", "-c", "4096"]
        env = os.environ | hub.env
        return subprocess.run(limited + flags, env=env, capture_output=True, text=True).stderr

    assert re.search(
        "owner/repo: the model does not fit: .* try -hf owner/repo:IQ2_S$", refused(3_000_000)
    )
    assert refused(1_000_000).endswith("try a smaller quantisation or model\n")
    assert not list((hub.cache / "blobs").iterdir())


def test_a_download_larger_than_the_free_disk_is_not_begun(hub):
    hub.claimed_sizes = {"x.gguf": 10**17}
    assert "needs 100000000.00 GB, but the disk" in refusal(*REPO, env=hub.env)
    assert hub.downloads() == []


def test_refusals_say_what_to_do(hub):
    hub.files = {"x-Q8_0.gguf": GGUF, "x-BF16.gguf": GGUF, "../x-Q4_0.gguf": GGUF}
    assert "x-BF16, x-Q8_0" in refusal("-hf", "owner/repo:Q2_K", env=hub.env)
    assert "not a file name" in refusal("-hf", "owner/repo:Q4_0", env=hub.env)
    assert "HF_TOKEN" in refusal("-hf", "owner/other", env=hub.env)
    assert "owner/repo" in refusal("-hf", "repo", env=hub.env)
    hub.faults["head"] = [(403, {"x_error_code": "GatedRepo"})]
    assert "accept its terms" in refusal("-hf", "owner/repo:Q8_0", env=hub.env)
    assert hub.downloads() == []


@pytest.mark.parametrize(
    ("partial", "starts"),
    [(GGUF[:1000], [1000]), (GGUF, []), (GGUF + b"junk", [0]), (b"junk", [4, 0])],
    ids=["begun", "whole", "too long", "damaged"],
)
def test_what_an_earlier_start_left_is_completed_or_replaced(hub, partial, starts):
    leave_partial(hub, partial)
    fetch(hub)
    assert [start for _, start in hub.downloads()] == starts
    assert [path.read_bytes() for path in (hub.cache / "blobs").iterdir()] == [GGUF]


def test_a_file_that_keeps_arriving_damaged_is_not_kept(hub):
    hub.corruptions = 2
    assert "damaged" in refusal(*REPO, env=hub.env)
    assert not list((hub.cache / "blobs").iterdir())


def test_what_is_pulled_is_listed_with_its_size_and_whether_it_runs(hub):
    def run(*words):
        return subprocess.run([BINARY, *words], env=hub.env, capture_output=True, text=True)

    assert run("list", "--json").stdout.strip() == "[]"
    hub.files = {"x-BF16.gguf": GGUF}
    path = run("pull", "owner/repo:bf16").stdout.strip()
    entry = {"name": "owner/repo:BF16", "path": path, "bytes": len(GGUF), "refusal": None}
    assert json.loads(run("list", "--json").stdout) == [entry]
    assert run("pull", "owner/repo:Q8_0").returncode == 1
    with open(path.replace("BF16", "Q2_K"), "wb") as damaged:
        damaged.write(GGUF[:1000])
    _, whole, damaged = run("list").stdout.splitlines()
    assert re.fullmatch(r"owner/repo:BF16 +\d\.\d MB +yes", whole) and "  no: " in damaged
