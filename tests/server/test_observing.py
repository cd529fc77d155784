"""Metrics, logs and request ids."""

import json

import pytest
from harness import CHAT, GREEDY, XING, Server, refusal, user, wait_until
from prometheus_client.parser import text_string_to_metric_families

DRAFTS = ["drafts", "draft_tokens", "accepted_tokens", "accepted_tokens_per_pos"]
TYPES = {
    "gauge": """vllm:num_requests_waiting vllm:num_requests_running vllm:kv_cache_usage_perc
        vllm:cache_config_info llamacpp:requests_processing llamacpp:requests_deferred
        llamacpp:prompt_tokens_seconds llamacpp:predicted_tokens_seconds llamacpp:n_tokens_max
        llamacpp:n_busy_slots_per_decode""",
    "counter": """vllm:prompt_tokens vllm:generation_tokens vllm:request_success
        vllm:prefix_cache_queries vllm:prefix_cache_hits vllm:num_preemptions llamacpp:n_decode
        llamacpp:prompt_tokens llamacpp:prompt_seconds llamacpp:tokens_predicted
        llamacpp:tokens_predicted_seconds """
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
