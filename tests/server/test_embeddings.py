"""Embeddings and reranking, against sentence-transformers."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from harness import CHAT, FIXTURES, XING, Server, refusal, user
from safetensors.numpy import load_file

ENCODERS = FIXTURES / "encoders"
EXPECTED = load_file(ENCODERS / "expected.safetensors")
QUERY, TEXTS, TOKENS = json.loads((ENCODERS / "inputs.json").read_text()).values()
EMBED, RERANK = "/v1/embeddings", "/v1/rerank"


@pytest.fixture(scope="module")
def bert():
    with Server("-m", ENCODERS / "bert") as server:
        yield server


@pytest.fixture(scope="module")
def reranker():
    with Server("-m", ENCODERS / "bert-reranker") as server:
        yield server


def embed(server, inputs, **fields):
    reply = server.sdk.embeddings.create(model="any", input=inputs, **fields)
    assert [item.index for item in reply.data] == list(range(len(reply.data)))
    return np.array([item.embedding for item in reply.data], np.float32)


def scores(server):
    results = server.post(RERANK, query=QUERY, documents=TEXTS)["results"]
    assert results == sorted(results, key=lambda result: -result["relevance_score"])
    return [result["relevance_score"] for result in sorted(results, key=lambda r: r["index"])]


def unit(vector):
    return vector / np.linalg.norm(vector, axis=-1, keepdims=True)


@pytest.mark.parametrize(
    "expected, flags",
    [
        ("bert.mean", ["-m", ENCODERS / "bert"]),
        ("bert.mean", ["-m", ENCODERS / "bert", "--cpu-kernels", "reference"]),
        ("bert.mean", ["-m", ENCODERS / "bert", "--cpu-kernels", "portable"]),
        ("bert.cls", ["-m", ENCODERS / "bert.gguf", "--embeddings", "--pooling", "cls"]),
        ("bert.max", ["-m", ENCODERS / "bert.gguf", "--pooling", "max"]),
        *[
            (name, ["-hf", name])
            for name in ["sentence-transformers/all-MiniLM-L6-v2", "intfloat/e5-small-v2"]
        ],
    ],
)
def test_an_encoder_gives_the_vectors_of_sentence_transformers(expected, flags):
    with Server(*flags) as server:
        np.testing.assert_allclose(embed(server, TEXTS), EXPECTED[expected], atol=2e-5)


@pytest.mark.parametrize(
    "name", ["bert-reranker", "roberta-reranker", "cross-encoder/ms-marco-MiniLM-L6-v2"]
)
def test_a_reranker_gives_the_scores_of_sentence_transformers(name):
    with Server(*(["-hf", name] if "/" in name else ["-m", ENCODERS / name])) as server:
        np.testing.assert_allclose(scores(server), EXPECTED[name], atol=1e-4)


@pytest.mark.parametrize(
    "flags, pool",
    [
        ([], lambda states: states[-1]),
        (["--pooling", "mean", "-ub", "37"], lambda states: states.mean(0)),
        (["--pooling", "cls"], lambda states: states[0]),
    ],
)
def test_a_decoder_pools_the_states_of_transformers_and_still_generates(flags, pool):
    lengths = [300, 1, 40, 17]
    expected = [unit(pool(EXPECTED["qwen3.states"][:length])) for length in lengths]
    with Server("-m", FIXTURES / "qwen3-tiny", "--embeddings", *flags) as server:
        together = embed(server, [TOKENS[:length] for length in lengths])
        # The KV cache is F16.
        np.testing.assert_allclose(together, expected, atol=2e-3)
        assert server.complete(TOKENS, max_tokens=1).usage.completion_tokens == 1
        for length, vector in zip(lengths, together, strict=True):
            assert (embed(server, TOKENS[:length])[0] == vector).all()


def test_a_model_with_mtp_embeds_beside_its_streams():
    with Server("-m", XING, "--embeddings", "--pooling", "mean", "-c", "4096") as server:
        alone = embed(server, TEXTS)
        with server.stream(max_tokens=2000):
            assert (embed(server, TEXTS) == alone).all()


@pytest.mark.parametrize("model", [ENCODERS / "bert", FIXTURES / "qwen3-tiny"])
def test_pooling_and_normalising_follow_the_folder_unless_a_flag_says_otherwise(model, tmp_path):
    folder = shutil.copytree(model, tmp_path / "model")
    kinds = [{"type": f"sentence_transformers.models.{k}"} for k in ["Transformer", "Pooling"]]
    (folder / "modules.json").write_text(json.dumps(kinds))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode_cls_token": true}')
    with Server("-m", folder) as own, Server("-m", folder, "--pooling", "none") as unpooled:
        (tokens,) = unpooled.post("/embeddings", content=TEXTS[0])
        assert len(tokens["embedding"]) > 5
        assert (embed(own, TEXTS[0])[0] == np.float32(tokens["embedding"][0])).all()
    (folder / "modules.json").write_text(json.dumps([*kinds, {"type": "models.Dense"}]))
    assert "Dense" in refusal("-m", folder, "--embeddings")


def test_a_vector_is_the_same_alone_in_a_batch_and_beside_other_requests(bert):
    texts = [f"{TEXTS[number % 3]} {'a ' * (number % 37)}" for number in range(150)]
    with ThreadPoolExecutor(8) as pool:
        batches = [pool.submit(embed, bert, texts) for _ in range(2)]
        alone = np.concatenate(list(pool.map(lambda text: embed(bert, text), texts)))
    assert all((batch.result() == alone).all() for batch in batches)


def test_every_form_of_input_and_output_gives_the_same_vector(bert):
    tokens = bert.post("/tokenize", content=QUERY, add_special=True)["tokens"]
    (vector,) = embed(bert, QUERY, encoding_format="float")
    for inputs in [QUERY, [QUERY], tokens, [tokens]]:
        assert (embed(bert, inputs) == vector).all()
    assert (np.float32(bert.post("/embedding", content=QUERY)[0]["embedding"]) == vector).all()
    np.testing.assert_allclose(embed(bert, QUERY, dimensions=7)[0], unit(vector[:7]), atol=1e-6)
    usage = bert.post(EMBED, input=[QUERY] * 2)["usage"]
    assert usage == {"prompt_tokens": 2 * len(tokens), "total_tokens": 2 * len(tokens)}


@pytest.mark.parametrize(
    "body, param",
    [
        ({}, "input"),
        ({"input": []}, "input"),
        ({"input": [[5], []]}, "input[1]"),
        ({"input": [99999]}, "input"),
        ({"input": 1.5}, "input"),
        ({"input": ["a"] * 2049}, "input"),
        ({"input": ["a", "a " * 201]}, "input[1]"),
        ({"input": "a", "dimensions": 97}, "dimensions"),
        ({"input": "a", "encoding_format": "hex"}, "encoding_format"),
    ],
)
def test_a_wrong_input_is_named_and_never_cut(bert, body, param):
    assert bert.post(EMBED, status=400, **body)["error"]["param"] == param


def test_an_input_may_fill_the_context(bert):
    assert bert.post(EMBED, input="a " * 200)["usage"]["prompt_tokens"] == 202


def test_reranking_has_the_forms_of_jina_and_of_text_embeddings_inference(reranker):
    best = int(EXPECTED["bert-reranker"].argmax())
    objects = [{"text": text} for text in TEXTS]
    (result,) = reranker.post("/rerank", query=QUERY, documents=objects, top_n=1)["results"]
    assert (result["index"], result["document"]) == (best, objects[best])
    first = reranker.post("/v1/reranking", query=QUERY, texts=TEXTS)[0]
    assert first == {"index": best, "score": result["relevance_score"]}
    error = reranker.post(RERANK, status=400, query=QUERY, documents=["a", "a " * 200])["error"]
    assert (error["param"], error["code"]) == ("documents[1]", "context_length_exceeded")


def test_a_model_says_what_it_cannot_do(bert, reranker, xing):
    body = {"input": "a", "query": "a", "documents": ["a"], "messages": user("a"), "prompt": "a"}
    for server, paths, cause in [
        (bert, [CHAT, "/completion", "/v1/responses"], "cannot generate"),
        (bert, [RERANK], "cross-encoder"),
        (reranker, [EMBED], "it is a reranker"),
        (xing, [EMBED], "--embeddings"),
    ]:
        for path in paths:
            assert cause in server.post(path, status=501, **body)["error"]["message"]
    assert [s.get("/v1/models")["data"][0]["task"] for s in [bert, reranker, xing]] == [
        "embed",
        "rerank",
        "generate",
    ]


def test_a_file_without_a_tensor_that_scores_need_is_refused_by_name():
    assert "pooler" in refusal("-m", ENCODERS / "bert-reranker.gguf", "--reranking")
    assert "classifier" in refusal("-m", ENCODERS / "bert", "--reranking")
