"""Requests share the server: nobody is kept waiting by somebody else's work or trouble."""

import shutil
from concurrent.futures import ThreadPoolExecutor

from harness import GGUFS, XING, Server

COMPLETIONS = "/v1/completions"


def test_a_short_request_is_answered_while_a_long_prompt_is_read():
    with Server("-m", XING, "-c", "16384", "-ub", "16") as server:
        prompt = [5 + n % 700 for n in range(8000)]
        long = server.stream("/completion", prompt=prompt, return_progress=True)
        server.post(COMPLETIONS, prompt=[9] * 8, max_tokens=4)
        assert server.metric("llamacpp:prompt_tokens_total") < 8000
        long.close()


def test_a_key_that_fills_the_slots_and_the_queue_does_not_shut_out_another():
    flags = ["-c", "60000", "-np", "2", "--max-queue", "2", "--api-key", "first,second"]
    with Server("-m", XING, *flags) as server:

        def send(key, **body):
            return server.request("POST", COMPLETIONS, body, {"Authorization": f"Bearer {key}"})

        greedy = send("first", prompt=[5, 6, 7], ignore_eos=True, stream=True, n=4)
        assert greedy.status == 200
        # Validation would give a 400 for this prompt, so the queue has refused it before that.
        assert send("first", prompt=[10**9]).status == 503
        assert send("second", prompt=[9] * 8, max_tokens=2).status == 200
        greedy.close()


def test_a_costly_grammar_gives_the_same_text_beside_other_streams():
    grammar = 'root ::= s "#"\ns ::= [a-zA-Z ,.] | s s'
    body = {"prompt": "Hello", "grammar": grammar, "seed": 3, "max_tokens": 40}
    with Server("-m", XING, "-c", "4096") as server:

        def text(body):
            return server.post(COMPLETIONS, **body)["choices"][0]["text"]

        bodies = [body, {"prompt": "Hello", "seed": 1, "max_tokens": 200}] * 2
        alone = [text(body) for body in bodies]
        with ThreadPoolExecutor(4) as pool:
            assert list(pool.map(text, bodies)) == alone


def test_a_model_file_that_is_truncated_while_serving_is_named(tmp_path):
    model = shutil.copy(GGUFS / "full-bf16.gguf", tmp_path / "model.gguf")
    with Server("-m", model, "-c", "512", "--shutdown-timeout", "1") as server:
        model.write_bytes(b"")
        server.post(COMPLETIONS, status=500, prompt="Hello", max_tokens=2)
        assert server.process.wait(20) == 1
        assert f"{model} can no longer be read as it was loaded" in server.log()
