"""Metrics, logs and request ids."""

import json
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest
from harness import BINARY, CHAT, GREEDY, XING, Server, refusal, user, wait_until
from prometheus_client.parser import text_string_to_metric_families

DRAFTS = ["drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos"]
TYPES = {
    "gauge": """vllm:num_requests_waiting vllm:num_requests_running vllm:kv_cache_usage_perc
        vllm:cache_config_info llamacpp:requests_processing llamacpp:requests_deferred
        llamacpp:prompt_tokens_seconds llamacpp:predicted_tokens_seconds llamacpp:n_tokens_max
        llamacpp:n_busy_slots_per_decode process_resident_memory_bytes
        process_virtual_memory_bytes process_start_time_seconds xingserve_build_info""",
    "counter": """vllm:prompt_tokens vllm:generation_tokens vllm:request_success
        vllm:prefix_cache_queries vllm:prefix_cache_hits vllm:num_preemptions llamacpp:n_decode
        llamacpp:prompt_tokens llamacpp:prompt_tokens_cached llamacpp:prompt_seconds
        llamacpp:tokens_predicted
        llamacpp:tokens_predicted_seconds process_cpu_seconds xingserve_http_requests """
    + " ".join(f"{peer}:spec_decode_num_{x}" for peer in ["vllm", "llamacpp"] for x in DRAFTS),
    "histogram": """vllm:time_to_first_token_seconds vllm:inter_token_latency_seconds
        vllm:e2e_request_latency_seconds vllm:request_queue_time_seconds
        vllm:request_prefill_time_seconds vllm:request_decode_time_seconds
        vllm:request_time_per_output_token_seconds vllm:request_prompt_tokens
        vllm:request_generation_tokens""",
}


def test_metrics_have_the_peers_names_and_agree_with_the_replies():
    with Server("-m", XING, "-a", "tiny", "--spec-draft-n-min", "2") as server:
        body = {"prompt": [5] * 40, "max_tokens": 30, "ignore_eos": True, **GREEDY}
        timings = [server.post("/v1/completions", **body)["timings"] for _ in range(2)]
        response = server.request("GET", "/metrics")
        assert response.getheader("content-type").startswith("text/plain; version=0.0.4")
        families = list(text_string_to_metric_families(response.read().decode()))
    expected = {name: kind for kind, names in TYPES.items() for name in names.split()}
    assert {family.name: family.type for family in families} == expected
    samples = [sample for family in families for sample in family.samples]
    for sample in samples:
        assert sample.labels.get("model_name") == ("tiny" if "vllm:" in sample.name else None)

    def total(name, **labels):
        matching = (s for s in samples if labels.items() <= s.labels.items())
        return sum(s.value for s in matching if s.name == f"vllm:{name}")

    def replied(field):
        return sum(timing[field] for timing in timings)

    assert total("prompt_tokens_total") == total("request_prompt_tokens_sum") == 80
    assert total("generation_tokens_total") == total("request_generation_tokens_sum") == 60
    assert total("prefix_cache_hits_total") == replied("cache_n") > 0
    assert total("request_success_total", finished_reason="length") == 2
    assert total("request_success_total") == total("time_to_first_token_seconds_count") == 2
    assert total("spec_decode_num_draft_tokens_total") == replied("draft_n") > 0
    assert total("spec_decode_num_accepted_tokens_per_pos_total") == replied("draft_n_accepted")
    decoding = pytest.approx(replied("predicted_ms") / 1000)
    assert total("inter_token_latency_seconds_sum") == decoding
    assert total("request_decode_time_seconds_sum") == decoding


def scrape(server, name, key="", path="/metrics"):
    """The values of a series, by the values of their labels."""
    text = server.request("GET", path, headers={"x-api-key": key}).read().decode()
    samples = (s for family in text_string_to_metric_families(text) for s in family.samples)
    return {tuple(s.labels.values()): s.value for s in samples if s.name == name}


@pytest.mark.parametrize("prefix", ["", "/llm"])
def test_replies_are_counted_by_pattern_so_that_clients_cannot_add_series(prefix):
    with Server("-m", XING, "--api-key", "k", "--api-prefix", prefix or "/") as server:
        for number in range(3):
            for path in [f"/v1/models/{number}", f"/nothing/{number}", "/tokenize"]:
                server.request("GET", prefix + path, headers={"x-api-key": "k"}).read()
        server.request("POST", prefix + CHAT, {}).read()
        counts = scrape(server, "xingserve_http_requests_total", "k", f"{prefix}/metrics")
    assert {labels: n for labels, n in counts.items() if labels[0] != "/health"} == {
        (prefix + "/v1/models/{*id}", "200"): 3,
        (prefix + "/tokenize", "405"): 3,
        (prefix + CHAT, "401"): 1,
        ("other", "404"): 3,
    }


def test_tokens_are_counted_by_name_and_only_the_scraper_sees_every_name(tmp_path):
    bob = 'b"o\\b} 1'
    (tmp_path / "keys").write_text(f"a1 # ada\na2 # ada\nb # {bob}\nm # metrics\n")
    with Server("-m", XING, "--api-key-file", tmp_path / "keys") as server:
        body = {"prompt": [5] * 20, "max_tokens": 3, "ignore_eos": True}
        for key, n in [("a1", 1), ("a1", 1), ("a2", 1), ("b", 2), ("wrong", 1)]:
            server.request("POST", "/v1/completions", body | {"n": n}, {"x-api-key": key}).read()
        server.signal(signal.SIGHUP, "reread the key file")
        for kind, of_ada, of_bob in [("prompt", 60, 20), ("cached", 16, 0), ("generation", 9, 6)]:
            name = f"xingserve_key_{kind}_tokens_total"
            assert scrape(server, name, "m") == {("ada",): of_ada, (bob,): of_bob, ("metrics",): 0}
            assert scrape(server, name, "a2") == {("ada",): of_ada}
        assert b"ada" not in server.request("GET", "/metrics", headers={"x-api-key": "b"}).read()


def test_the_process_metrics_agree_with_the_system(xing):
    started = xing.request("GET", "/metrics").getheader("Process-Start-Time-Unix")
    assert int(started) == xing.metric("process_start_time_seconds")
    process = psutil.Process(xing.process.pid)
    before = sum(process.cpu_times()[:2])
    seconds = xing.metric("process_cpu_seconds_total")
    assert before - 0.02 <= seconds <= sum(process.cpu_times()[:2]) + 0.02
    memory = pytest.approx(process.memory_info().rss, rel=0.1)
    assert xing.metric("process_resident_memory_bytes") == memory
    assert xing.metric("process_start_time_seconds") == pytest.approx(process.create_time(), abs=2)
    version = subprocess.check_output([BINARY, "--version"], text=True).split()[1]
    assert scrape(xing, "xingserve_build_info") == {(version,): 1}


def test_each_request_gets_an_id_and_one_json_line():
    with Server("-m", XING, "--log-format", "json") as server:
        body = {"messages": user("private words"), "n": 2, "max_tokens": 5, "ignore_eos": True}
        named = server.request("POST", CHAT, body, {"x-request-id": "mine"})
        usage = json.load(named)["usage"]
        refused = server.request("POST", CHAT, body | {"top_k": "private words"})
        server.stream().close()
        unanswered = server.send("POST", "/completion", {"prompt": [5], "ignore_eos": True})
        wait_until(
            lambda: server.metric("vllm:prompt_tokens_total") == 2 * usage["prompt_tokens"] + 2
        )
        unanswered.close()

        def requests():
            lines = [json.loads(line) for line in server.log().splitlines()]
            return {(x["status"], x["path"]): x for x in lines if x["message"] == "request"}

        wait_until(lambda: len(requests()) == 4)
        lines = requests()
        assert server.log().count('"message":"request"') == 4 and "private" not in server.log()
    done = lines[200, CHAT]
    assert done["id"] == named.getheader("x-request-id") == "mine"
    assert (done["prompt_tokens"], done["generated"]) == (usage["prompt_tokens"], 10)
    assert done["ms"] >= done["prompt_ms"] > 0 and done["finish_reason"] == "length"
    assert lines[400, CHAT]["id"] == refused.getheader("x-request-id")
    assert lines[400, CHAT]["error"] == "invalid top_k"
    assert lines[200, "/v1/completions"]["finish_reason"] == "abort"
    assert lines[499, "/completion"]["finish_reason"] == "abort"


def test_a_failed_start_is_json_too():
    line = json.loads(refusal("-m", "absent.gguf", "--log-format", "json"))
    assert line["level"] == "ERROR" and "absent.gguf" in line["message"]


def test_the_log_file_is_appended_to_and_has_what_standard_error_has(tmp_path):
    file = tmp_path / "log"
    failure = refusal("-m", "absent.gguf", "--log-file", file)
    with Server("-m", XING, env={"LLAMA_ARG_LOG_FILE": str(file)}) as server:
        server.get("/props")
        wait_until(lambda: "/props" in file.read_text() and "listening on" in file.read_text())
        first, *rest = file.read_text().splitlines()
        untimed = [sorted(x.split(" ", 1)[1] for x in y) for y in [rest, server.log().splitlines()]]
        assert first == failure and untimed[0] == untimed[1]
    assert f"--log-file {tmp_path}: Is a directory" in refusal("-m", XING, "--log-file", tmp_path)


@pytest.mark.parametrize("is_read_at_last", [False, True])
def test_a_log_that_nobody_reads_holds_up_neither_requests_nor_the_exit(is_read_at_last):
    requests = 5000 if is_read_at_last else 500
    with Server("-m", XING, stderr=subprocess.PIPE) as server, ThreadPoolExecutor(1) as pool:
        connection = server.send("GET", "/health")
        for _ in range(requests):
            connection.getresponse().read()
            connection.request("GET", "/" + "a" * 128)
        assert connection.getresponse().status == 404
        if is_read_at_last:
            lines = (line.decode() for line in server.process.stderr)
            kept = 0
            while "were dropped" not in (line := pool.submit(next, lines).result(60)):
                kept += "status=404" in line
            assert kept + int(line.split()[2]) == requests
        server.process.terminate()
        assert server.process.wait(60) == 0
