"""Starting within a limit on the process's memory, and failing before memory is wasted."""

import re
import shutil
from concurrent.futures import ThreadPoolExecutor

import gguf
import pytest
from harness import BINARY, FIXTURES, XING, Server, refusal


@pytest.mark.parametrize("limit", ["-v 2000000", "-v 800000", "-d 2000000"])
def test_the_kv_cache_fits_a_ulimit_and_leaves_room_to_work(tmp_path, limit):
    command = tmp_path / "limited"
    command.write_text(f'#!/bin/sh\nulimit {limit}\nexec "{BINARY}" "$@"\n')
    command.chmod(0o755)
    # So many slots could use more KV cache than the limit has room for.
    with Server("-m", XING, "-np", "1024", command=command) as server:
        assert 0 < float(re.search(r"of KV cache \((.*?) GB", server.log())[1]) < 1
        with ThreadPoolExecutor(16) as pool:
            replies = pool.map(lambda n: server.complete([5 + n] * 300, max_tokens=1), range(16))
        assert [reply.usage.prompt_tokens for reply in replies] == [300] * 16


def test_a_vocabulary_is_refused_before_the_weights_are_loaded(tmp_path):
    path = shutil.copyfile(FIXTURES / "deepseek3-tiny/model-f16.gguf", tmp_path / "x.gguf")
    gguf.GGUFReader(path, "r+").fields["tokenizer.ggml.pre"].parts[-1][:] = ord("z")
    # If the weights were loaded first, the error would be about this KV cache's size.
    assert "pre-tokenizer" in refusal("-m", path, "-c", "2000000000")
