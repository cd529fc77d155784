"""The flags that are about speed do their work. No time is asserted."""

import platform
import re
import subprocess

import pytest
from harness import BINARY, FIXTURES, GREEDY, XING, Server, refusal

LLAMA = FIXTURES / "llama-tiny"
DRAFTS = "vllm:spec_decode_num_draft_tokens_total"


def repeat_one_token(*flags):
    with Server("-m", LLAMA, *flags) as server:
        reply = server.complete([9, 8, 7], GREEDY, logit_bias={"40": 100}, max_tokens=60)
        return reply.choices[0].text, server.metric(DRAFTS)


@pytest.mark.parametrize(
    ("flags", "drafts"),
    [
        ([], True),
        (["--spec-type", "ngram-mod"], True),
        (["--spec-type", "draft-mtp,ngram-simple"], True),
        (["--spec-type", "draft-mtp"], False),
        (["--spec-draft-n-max", "0"], False),
    ],
)
def test_a_model_without_an_mtp_head_drafts_by_lookup(flags, drafts):
    plain, _ = repeat_one_token("--spec-type", "none")
    text, count = repeat_one_token(*flags)
    assert (text, count > 0) == (plain, drafts)


def test_quantize_moves_log_probabilities_a_little():
    def logprobs(*flags):
        with Server("-m", LLAMA, *flags) as server:
            reply = server.complete([9, 8, 7], GREEDY, max_tokens=1, logprobs=5)
            return sorted(reply.choices[0].logprobs.top_logprobs[0].values())

    exact, rounded = logprobs(), logprobs("--quantize", "Q8_0")
    assert rounded != exact and rounded == pytest.approx(exact, abs=0.25)


def test_kernels_of_another_processor_are_refused():
    other = "avx2" if platform.machine() in ("arm64", "aarch64") else "neon"
    assert "this processor cannot run" in refusal("-m", XING, "--cpu-kernels", other)


def test_bench_reports_speeds_bandwidth_and_ops():
    sizes = ["--prompt-tokens", "40", "--tokens", "8", "--streams", "2", "--device", "cpu"]
    report = subprocess.check_output([BINARY, "bench", "-m", XING, *sizes], text=True)
    rates = re.findall(r"^(\w+) +[\d.]+ tokens/s", report, re.M)
    assert rates == ["prefill", "decode", "mtp", "batch"]
    assert re.search(r"a token, \d+% of [\d.]+ GB/s", report)
    # Each of the 8 tokens goes through the output matrix once.
    assert re.search(r"^\w+ 768x128 +8 ", report, re.M)
