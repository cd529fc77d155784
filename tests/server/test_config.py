"""Flags override variables, which override configuration files."""

import re
import subprocess

import pytest
from harness import BINARY, FIXTURES, GGUFS, ROOT, XING, Server, refusal

EXAMPLE = ROOT / "config/xingserve.toml"


def defaults(server, headers=None):
    return server.get("/props", headers)["default_generation_settings"]["params"]


def config(folder, text, name="settings.toml"):
    (folder / name).write_bytes(text if isinstance(text, bytes) else text.encode())
    return ["--config", folder / name]


def test_each_source_beats_the_weaker_ones(tmp_path):
    first = "temp = 0.25\ntop-k = 1\ntop-p = 0.25\nmin-p = 0.25\nalias = ['a', 'b']\nseed = 7"
    second = "temperature = 0.5\ntop_k = 2\ntop-p = 0.5\nalias = 'c'"
    files = config(tmp_path, first, "1.toml") + config(tmp_path, second, "2.toml")
    env = {"LLAMA_ARG_TEMPERATURE": "0.75", "LLAMA_ARG_TOP_K": "3", "LLAMA_ARG_MIN_P": ""}
    with Server("-m", XING, *files, "--temp", "1", env=env) as server:
        params = defaults(server)
        names = ["temperature", "top_k", "top_p", "min_p", "seed"]
        assert [params[name] for name in names] == [1, 3, 0.5, 0.25, 7]
        assert server.get("/v1/models")["data"][0]["aliases"] == ["c"]


def test_a_setting_overrides_its_alternative_from_a_weaker_source(tmp_path):
    file = config(tmp_path, "hf-repo = 'no/such'\nchat-template-file = 'absent'\nno-slots = true")
    env = {"LLAMA_ARG_MODEL": str(XING), "LLAMA_ARG_CHAT_TEMPLATE_FILE": "absent"}
    with Server(*file, "--chat-template", "chatml", "--slots", env=env) as server:
        assert "<|im_start|>" in server.get("/props")["chat_template"]
        assert server.request("GET", "/slots").status == 200


def test_paths_start_at_the_files_folder_and_values_keep_their_types(tmp_path):
    (tmp_path / "my model").symlink_to(XING)
    (tmp_path / "keys.txt").write_text("secret\n")
    text = """
        model = "my model"
        api-key-file = "~/keys.txt"
        no-webui = true
        offline = false
        metrics = false
        dry-sequence-breaker = []
        chat-template = "{{ greeting }}{{ messages[0].content }}"
        [chat-template-kwargs]
        greeting = "hello, "
    """
    env = {"XINGSERVE_CONFIG": str(config(tmp_path, text)[1]), "HOME": str(tmp_path)}
    with Server(env=env) as server:
        key = {"x-api-key": "secret"}
        assert defaults(server, key)["dry_sequence_breakers"] == []
        assert [server.request("GET", "/metrics", headers=h).status for h in [{}, key]] == [
            401,
            501,
        ]
        assert server.request("GET", "/").read() == b"xingserve is running\n"
        body = {"messages": [{"role": "user", "content": "you"}]}
        assert b"hello, you" in server.request("POST", "/apply-template", body, key).read()


def test_a_file_as_windows_saves_it_reads_the_same(tmp_path):
    text = "# café\r\nalias = 'é'\r\n".encode("utf-8-sig")
    with Server("-m", XING, *config(tmp_path, text)) as server:
        assert server.get("/v1/models")["data"][0]["id"] == "é"


@pytest.mark.parametrize(
    "text, cause",
    [
        ("ctx-sise = 1", 'unknown key "ctx-sise"; did you mean "ctx-size"?'),
        ("colour-scheme = 1", 'unknown key "colour-scheme"'),
        ("config = 'other.toml'", 'unknown key "config"'),
        ("[server]\nport = 1", 'unknown key "server"; settings stand under no [section]'),
        ("port = 1".encode("utf-16"), "valid UTF-8"),
        ("port = 99999", "port: invalid value '99999'"),
        ("port = [1, 2]", "port: expected a string, a number, true or false"),
        ("log-format = 'xml'", "[possible values: text, json]"),
        ("offline = 'yes'", "offline: expected true or false"),
        ("temp = 1\ntemperature = 2", "temperature is set twice"),
        ("port = 1\napi-key = sk-secret", "line 2: "),
    ],
)
def test_a_wrong_setting_is_named_with_its_file(tmp_path, text, cause):
    line = refusal("-m", XING, *config(tmp_path, text))
    assert "settings.toml: " in line and cause in line and "secret" not in line


def test_every_line_of_the_example_is_a_valid_setting(tmp_path):
    everything = re.sub(r"^#(?=[a-z])", "", EXAMPLE.read_text(), flags=re.MULTILINE)
    assert "\nmax-queue = 1024" in everything
    command = [BINARY, "inspect", "-m", XING, *config(tmp_path, everything)]
    assert "layers" in subprocess.run(command, check=True, capture_output=True, text=True).stdout


@pytest.mark.parametrize(
    "flags",
    [
        ["-m", XING],
        ["-m", GGUFS / "full-bf16.gguf"],
        ["-m", FIXTURES / "llama-tiny", "--config", ROOT / "config/xing4_0.toml"],
    ],
)
def test_xing_samples_as_its_makers_do_and_the_preset_says_the_same(flags):
    with Server("--config", EXAMPLE, *flags) as server:
        params = defaults(server)
    names = ["temperature", "top_p", "repeat_penalty", "repeat_last_n", "top_k", "min_p"]
    assert [params[name] for name in names] == pytest.approx([1, 0.95, 1.05, -1, 0, 0])
    assert len(params["samplers"]) == 9
    assert params["samplers"].index("temperature") < params["samplers"].index("top_p")


def test_every_flag_and_variable_is_documented():
    usage = subprocess.run([BINARY, "--help"], capture_output=True, text=True).stdout
    flags = set(re.findall(r"^ +(?:-\w, )?(--[\w-]+)", usage, re.MULTILINE)) - {
        "--script",
        "--help",
        "--version",
    }
    variables = {name.removeprefix("LLAMA_ARG_") for name in re.findall(r"env:\s+(\w+)", usage)}
    manual = "".join((ROOT / f"docs/{page}.md").read_text() for page in ["configuration", "memory"])
    assert len(flags) > 60 and len(variables) > 40
    assert {name for name in flags | variables if f"{name}`" not in manual} == set()
