"""llama-server's command lines carry over, and a mistake in one is named at start."""

import http.client
import json
import os
import subprocess

import anthropic
import openai
import pytest
from harness import BINARY, CHAT, FIXTURES, XING, Actor, Server, refusal, user, wait_until

LLAMA = FIXTURES / "llama-tiny"


def defaults(server):
    return server.get("/props")["default_generation_settings"]["params"]


def logged(server):
    wait_until(lambda: "listening on" in server.log())
    return server.log()


def test_tuning_flags_and_their_variables_are_ignored_with_a_log_line():
    text = """--no-jinja -tb 0 --numa isolate --rpc a,b -ctkd q8_0 --spec-draft-ngl -1
        -nkvo --webui -lm mmap -ctxcp 8 --direct-io --tags a,b --backend-sampling -fa
        --control-vector-layer-range 1 2 -Cr 0-3 --no-context-shift"""
    line = text.split()
    env = {
        "LLAMA_ARG_NUMA": "isolate",
        "LLAMA_ARG_CONTEXT_SHIFT": "0",
        "LLAMA_ARG_NO_HOST": "1",
        "LLAMA_ARG_WHATEVER": "1",
    }
    with Server("-m", LLAMA, *line, "--top-k", "7", env=env) as server:
        assert defaults(server)["top_k"] == 7
        listed = logged(server).split("no effect here: ")[1].splitlines()[0]
    flags = [word for word in line if word.startswith("-") and word != "-1"]
    assert listed.split() == [*flags, *sorted(env), "(unknown)"]


@pytest.mark.parametrize(
    "flags, variable, value",
    [
        (["--context-shift"], "LLAMA_ARG_CONTEXT_SHIFT", "1"),
        (["--no-prefill-assistant"], "LLAMA_ARG_PREFILL_ASSISTANT", "off"),
        (["--no-cors-credentials"], "LLAMA_ARG_NO_CORS_CREDENTIALS", "1"),
        (["--tools", "all"], "LLAMA_ARG_TOOLS", "all"),
        (["--ssl-key-file", "a.pem"], "LLAMA_ARG_SSL_KEY_FILE", "a.pem"),
        (["--spec-synth-len", "0"], "LLAMA_ARG_SPEC_SYNTH_LEN", "0"),
    ],
)
def test_a_flag_and_its_variable_are_refused_with_the_same_remedy(flags, variable, value):
    by_flag = refusal("-m", LLAMA, *flags)
    assert by_flag.startswith(f"error: {flags[0]} is not supported; ")
    assert refusal("-m", LLAMA, env={variable: value}) == by_flag.replace(flags[0], variable, 1)


def test_other_spellings_are_followed():
    flags = ["--top-k", "0.0", "--kv-unified-per-slot", "96", "--dry-sequence-breaker", r"\n\\n"]
    with Server("-m", LLAMA, *flags, "-l", "77+100", env={"LLAMA_ARG_LOG_JSONL": "1"}) as server:
        params = defaults(server)
        assert (params["top_k"], params["dry_sequence_breakers"]) == (0, ["\n\\n"])
        assert server.get("/props")["default_generation_settings"]["n_ctx"] == 96
        body = {"prompt": "a", "n_predict": 2, "return_tokens": True}
        assert server.post("/completion", **body)["tokens"] == [77, 77]
        assert server.post("/completion", **body, logit_bias=[[78, 50]])["tokens"] == [78, 78]
        assert logged(server).startswith("{")


@pytest.mark.parametrize(
    "flags, expected",
    [
        (["--reasoning-effort", "low"], "low/True/"),
        (["--reasoning-effort", "default", "--no-reasoning-preserve"], "/True/True"),
        (["--reasoning-effort", "none", "--reasoning-preserve"], "none/False/False"),
    ],
)
def test_the_reasoning_flags_reach_the_template(flags, expected):
    template = "{{ reasoning_effort }}/{{ enable_thinking }}/{{ clear_thinking }}"
    with Server("-m", LLAMA, "--chat-template", template, *flags) as server:
        prompt = server.post("/apply-template", messages=user("hi"))["prompt"]
        assert prompt.lower() == expected.lower()
        body = {"messages": user("hi"), "reasoning_effort": "high"}
        assert server.post("/apply-template", **body)["prompt"].startswith("high/")


def test_flags_give_defaults_for_stopping():
    end = json.loads((LLAMA / "config.json").read_text())["eos_token_id"]
    body = {"prompt": "a", "n_predict": 4, "temperature": 0}
    with Server("-m", LLAMA, "-r", "", "-r", "x", "--ignore-eos") as server:
        body["logit_bias"] = [[server.post("/tokenize", content="\nx")["tokens"][-1], 100]]
        stopped = server.post("/completion", **body)
        assert (stopped["content"], stopped["stop_type"]) == ("", "word")
        free = server.post("/completion", **body, stop=[])
        assert free["content"] == "xxxx"
        body["logit_bias"] = [[end if isinstance(end, int) else end[0], 100]]
        assert server.post("/completion", **body)["stop_type"] == "limit"
        assert server.post("/completion", **body, ignore_eos=False)["stop_type"] == "eos"


def test_the_default_effort_sets_the_budget_that_a_request_would(tmp_path):
    with Actor(tmp_path, "--reasoning-effort", "minimal") as actor:
        actor.will_say("a " * 400)

        def reasoning_tokens(**fields):
            usage = actor.post(CHAT, messages=user("hi"), max_tokens=400, seed=0, **fields)["usage"]
            return usage["completion_tokens_details"]["reasoning_tokens"]

        assert reasoning_tokens() == reasoning_tokens(reasoning_effort="minimal") == 256
        assert reasoning_tokens(reasoning_effort="low") >= 300


def test_the_legacy_reasoning_format_is_deepseeks():
    with Server("-m", XING, "--reasoning-format", "deepseek-legacy") as server:
        body = {"messages": user("hi"), "max_tokens": 3, "seed": 1}
        messages = [
            server.post(CHAT, **body, reasoning_format=name)["choices"][0]["message"]
            for name in [None, "deepseek-legacy", "deepseek"]
        ]
    assert messages[0]["reasoning_content"] and messages == [messages[0]] * 3


@pytest.mark.parametrize(
    "flags, lines",
    [
        ("--spec-type draft-mtp --spec-type ngram-mod", ["drafts and prompt lookup"]),
        ("--spec-type draft-mtp --spec-type none", ["no speculation"]),
        ("--spec-type draft-eagle3,ngram-mod", ["request, prompt lookup", "WARN --spec-type"]),
        ("-ot exps=CPU", ["-ot is read as --cpu-moe"]),
        (r"-ot blk\.2\.ffn_.*_exps=CPU", ["-ot is read as --n-cpu-moe"]),
        ("-ot attn=CPU --slot-save-path .", ["WARN -ot has no", "WARN --slot-save-path has no"]),
    ],
)
def test_the_log_says_how_a_flag_was_read(flags, lines):
    with Server("-m", XING, *flags.split()) as server:
        assert [line for line in lines if line not in logged(server)] == []


@pytest.mark.parametrize(
    "flags, cause",
    [
        ("--device cuda:0,CUDA0", "--device names cuda:0 twice"),
        ("--device cuda:0,cpu", "only GPUs can be listed"),
        ("--device cuda:0 -ts 1,1", "more shares than --device has GPUs"),
        ("-c 512 --max-model-len 4096", "--max-model-len 4096 does not fit in the KV cache of -c"),
        ("--top-p 95", "--top-p: must be between 0 and 1, not 95"),
        ("--temp -1", "--temp: must be at least 0, not -1"),
        ("--temp nan", "--temp: must be at least 0, not NaN"),
        ("--presence-penalty inf", "must be a finite number"),
        ("--mirostat 3", "must be 0, 1 or 2"),
        ("--repeat-penalty 0", "must be above 0"),
        ("-n -3", "--n-predict must be at least 0"),
    ],
)
def test_a_default_out_of_range_is_refused_before_the_model_is_looked_for(flags, cause):
    assert cause in refusal("-m", "absent.gguf", *flags.split())


def test_a_default_that_the_model_cannot_honour_is_refused():
    assert "above the model's context" in refusal("-m", LLAMA, "--max-model-len", "99999999")
    assert "outside the vocabulary" in refusal("-m", LLAMA, "-l", "99999999-inf")
    assert "--top-p" in refusal("-m", LLAMA, env={"LLAMA_ARG_TOP_P": "95"})


@pytest.mark.parametrize(
    "line, hint",
    [
        ("-ctx 4096", "did you mean --ctx-size?"),
        ("-ctx-size 4096", "did you mean --ctx-size?"),
        ("-model a.gguf", "did you mean --model?"),
        ("--flash-atn on", "did you mean --flash-attn?"),
        ("--ssl-key a.pem", "did you mean --ssl-key-file?"),
        ("--ssl-key-file a.pem", "put a proxy in front"),
        ("--colour-scheme dark", "--help lists the flags"),
        ("bench --tokns 4", "did you mean --tokens?"),
        ("inpsect a.gguf", "did you mean `xingserve inspect`?"),
        ("serve", "serving needs no command"),
        ("a.gguf", "give -m a.gguf"),
        ("Owner/Repo", "give -hf Owner/Repo"),
        ("-m Owner/Repo:Q4_K_M", "give -hf Owner/Repo:Q4_K_M"),
        ("-hf here.gguf", "give -m here.gguf"),
        ("--api-key k --mlock true", "unexpected argument 'true'"),
    ],
)
def test_a_slip_gets_a_hint(tmp_path, line, hint):
    (tmp_path / "here.gguf").touch()
    env = os.environ | {"HF_HUB_OFFLINE": "1"}
    result = subprocess.run(
        [BINARY, *line.split()], cwd=tmp_path, env=env, capture_output=True, text=True, timeout=60
    )
    assert result.returncode != 0 and hint in result.stderr
    assert "--api-key-file" not in result.stderr


def test_the_model_list_has_every_field_of_both_protocols():
    flags = ["-a", "tiny", "--max-model-len", "96", "--max-output-tokens", "32"]
    with Server("-m", LLAMA, *flags) as server:
        page, one = server.get("/v1/models"), server.get("/v1/models/tiny")
        assert [model.display_name for model in server.anthropic.models.list()] == ["tiny"]
    assert page["data"] == [one]
    assert (page["has_more"], page["first_id"], page["last_id"]) == (False, "tiny", "tiny")
    assert openai.types.Model.model_validate(one).id == "tiny"
    model = anthropic.types.ModelInfo.model_validate(one)
    assert (model.max_input_tokens, model.max_tokens) == (96, 32)


def test_host_takes_a_list_of_addresses():
    with Server("-m", XING, "-c", "256", "--host", "127.0.0.2, 127.0.0.1") as server:
        connection = http.client.HTTPConnection("127.0.0.2", server.port)
        connection.request("GET", "/health")
        assert connection.getresponse().status == 200
