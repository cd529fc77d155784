"""The prompt cache on disk. Leaving a `with Server(...)` kills the server with SIGKILL."""

import json
import random
import shutil
import stat
import subprocess
from collections import Counter
from contextlib import suppress

import pytest
from harness import BINARY, FIXTURES, GREEDY, XING, Server, refusal, wait_until

PANGU = FIXTURES / "openpangu-tiny"
FAMILIES = ["xing4_0", "llama", "deepseek", "deepseek2-lite", "deepseek3", "openpangu"]
# A prompt and its answer fill this many pages, and part of one more.
PAGES = 12
CACHED = 16 * PAGES
METRIC = "xingserve_prompt_cache_"


def serve(folder, *flags, model=XING):
    return Server("-m", model, "-c", "1024", "-np", "2", "--prompt-cache-dir", folder, *flags)


def ask(server, seed=0, key=None, **fields):
    """The answer with its log-probabilities, and the number of cached tokens."""
    prompt = random.Random(seed).choices(range(20, 300), k=CACHED + 8)
    body = {"prompt": prompt, "max_tokens": 4, "ignore_eos": True, "logprobs": 5} | GREEDY | fields
    response = server.request("POST", "/v1/completions", body, {"x-api-key": key} if key else None)
    reply = json.load(response)
    assert response.status == 200, reply
    assert len(reply["choices"][0]["logprobs"]["token_logprobs"]) == 4
    return reply["choices"], reply["usage"]["prompt_tokens_details"]["cached_tokens"]


def entries(folder):
    return sorted(folder.glob("*.xingserve"))


def sizes(folder):
    """Of the entries, some of which a running server may be evicting."""
    found = []
    for entry in entries(folder):
        with suppress(FileNotFoundError):
            found.append(entry.stat().st_size)
    return found


def wait_for_pages(folder, pages=PAGES, model=XING):
    def is_written():
        # A ring has another size than a page.
        counts = Counter(sizes(folder)).values()
        return max(counts, default=0) >= pages and (model != PANGU or len(counts) > 1)

    wait_until(is_written)


@pytest.fixture(scope="module")
def first_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("first") / "cache"
    with serve(folder) as server:
        answer, _ = ask(server)
        wait_for_pages(folder)
    return folder, answer


@pytest.fixture
def answer(first_run):
    return first_run[1]


@pytest.fixture
def filled(first_run, tmp_path):
    """A folder that holds the first prompt's pages."""
    return shutil.copytree(first_run[0], tmp_path / "cache")


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prefix_outlives_a_kill_and_gives_the_same_bits(tmp_path, family):
    model = FIXTURES / f"{family}-tiny"
    with serve(tmp_path, model=model) as server:
        computed, cached = ask(server)
        assert cached == 0
        wait_for_pages(tmp_path, model=model)
    with serve(tmp_path, model=model) as server:
        restored, cached = ask(server)
        assert restored == computed
        assert cached > 0 if model == PANGU else cached == CACHED
        assert server.metric(METRIC + "hits_total") >= cached / 16
        assert server.metric(METRIC + "bytes") > 0


def test_a_q8_0_prefix_outlives_eviction_from_memory(tmp_path):
    with serve(tmp_path, "-c", "256", "-ctk", "q8_0") as server:
        computed, *_ = [ask(server, seed)[0] for seed in range(3)]
        wait_for_pages(tmp_path, 3 * PAGES)
        assert server.metric(METRIC + "hits_total") == 0
        assert ask(server) == (computed, CACHED)
        assert server.metric(METRIC + "hits_total") > 0


def test_each_key_and_each_salt_finds_only_its_own_pages(tmp_path):
    with serve(tmp_path, "--api-key", "ada,bob") as server:
        ask(server, key="ada", cache_salt="a")
        wait_for_pages(tmp_path)
    with serve(tmp_path, "--api-key", "bob,ada") as server:
        callers = [("bob", "a"), ("ada", "b"), ("ada", None), ("ada", "a")]
        cached = [ask(server, key=key, cache_salt=salt)[1] for key, salt in callers]
        assert cached == [0, 0, 0, CACHED]


@pytest.mark.parametrize(
    "flags",
    [
        "-ctk q8_0",
        "--rope-freq-base 12345",
        "--override-kv rms_norm_eps=float:0.001",
        "--quantize q8_0",
        "--cpu-kernels reference",
    ],
)
def test_a_setting_that_changes_the_bits_is_a_miss(filled, flags):
    with serve(filled, *flags.split()) as server:
        assert ask(server)[1] == 0


def test_a_model_is_known_by_its_content_and_not_by_its_path_or_capacity(filled, answer, tmp_path):
    moved = shutil.copytree(XING, tmp_path / "moved")
    with serve(filled, "-c", "512", "-np", "3", "-t", "1", model=moved) as server:
        assert ask(server) == (answer, CACHED)
    weights = bytearray((moved / "model.safetensors").read_bytes())
    weights[-4] ^= 1
    (moved / "model.safetensors").write_bytes(weights)
    with serve(filled, model=moved) as server:
        assert ask(server)[1] == 0


@pytest.mark.parametrize(
    "damage",
    [lambda file: file[:-1] + bytes([file[-1] ^ 1]), lambda file: file[: len(file) // 2]],
    ids=["flipped", "truncated"],
)
def test_a_damaged_page_is_computed_and_written_again(filled, answer, damage):
    # Each page is kept older than the one before it.
    sixth = sorted(entries(filled), key=lambda entry: entry.stat().st_mtime_ns)[-6]
    whole = sixth.read_bytes()
    sixth.write_bytes(damage(whole))

    def is_repaired():
        with suppress(FileNotFoundError):
            return sixth.read_bytes() == whole

    with serve(filled) as server:
        assert ask(server) == (answer, 5 * 16)
        wait_until(is_repaired)


def test_the_folder_stays_within_its_size_and_other_files_stay_in_it(filled):
    page = sizes(filled)[0]
    limit, first = 2 * PAGES * page, entries(filled)
    (filled / ("0" * 64)).write_bytes(bytes(limit))
    with serve(filled, "--prompt-cache-size", f"{limit} B") as server:
        for seed in range(1, 5):
            ask(server, seed)
        wait_until(lambda: server.metric(METRIC + "evictions_total") >= 3 * PAGES)
        assert 0 < server.metric(METRIC + "bytes") <= limit
    assert 0 < sum(sizes(filled)) <= limit
    assert not any(entry.exists() for entry in first)
    assert (filled / ("0" * 64)).exists()


def test_only_the_owner_can_read_the_files(first_run):
    folder, _ = first_run
    assert stat.S_IMODE(folder.stat().st_mode) == 0o700
    assert {stat.S_IMODE(entry.stat().st_mode) for entry in entries(folder)} == {0o600}


def test_two_servers_on_one_folder_use_each_others_pages(tmp_path):
    with serve(tmp_path) as one, serve(tmp_path) as other:
        first, second = ask(one, 1)[0], ask(other, 2)[0]
        wait_for_pages(tmp_path, 2 * PAGES)
        assert [ask(other, 1), ask(one, 2)] == [(first, CACHED), (second, CACHED)]


def test_a_folder_that_is_lost_fails_no_request_and_comes_back(filled, answer):
    with serve(filled) as server:
        # Unlike a change of mode, a file in the folder's place stops root too.
        shutil.rmtree(filled)
        filled.touch()
        assert ask(server) == (answer, 0)
        wait_until(lambda: "cannot write to the prompt cache" in server.log())
        ask(server, 1)
        filled.unlink()
        ask(server, 2)
        wait_for_pages(filled)
        assert server.log().count("cannot write to the prompt cache") == 1


def test_nothing_is_written_unless_a_folder_is_named(tmp_path):
    places = dict.fromkeys(["HOME", "XDG_CACHE_HOME", "TMPDIR"], str(tmp_path))
    env = places | {"XINGSERVE_PROMPT_CACHE_DIR": "", "XINGSERVE_PROMPT_CACHE_SIZE": "1GB"}
    flags = ["-m", XING, "-c", "1024", "--slot-save-path", tmp_path]
    with Server(*flags, env=env, cwd=tmp_path) as server:
        assert [ask(server)[1], ask(server)[1]] == [0, CACHED]
        server.process.terminate()
        server.process.wait(timeout=60)
    assert list(tmp_path.iterdir()) == []


def test_an_unusable_folder_or_a_size_without_a_unit_is_refused(tmp_path):
    file = tmp_path / "file"
    file.touch()
    assert f"--prompt-cache-dir {file}: " in refusal("-m", XING, "--prompt-cache-dir", file)
    command = [BINARY, "--prompt-cache-size", "20"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode != 0 and "needs a unit, as in 20MB or 20GB" in result.stderr
