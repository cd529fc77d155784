import subprocess
import sys

from harness import BINARY, ROOT


def test_a_short_soak_fails_no_request_gives_solo_answers_and_leaks_nothing():
    options = ["--binary", BINARY, "--seconds", "20", "--distinct", "30"]
    assert (
        subprocess.run([sys.executable, ROOT / "benches/soak.py", "soak", *options]).returncode == 0
    )
