"""The check that keeps imports from running in a circle."""

import subprocess

import pytest
from harness import ROOT

FOLDER = "mod a;\nmod b;\npub use self::{a::A, b::B};\n"


def check(tmp_path, files):
    for name, code in ({"lib.rs": "mod m;", "m/mod.rs": FOLDER} | files).items():
        (tmp_path / "src" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "src" / name).write_text(code)
    command = [ROOT / ".ci/imports.py", tmp_path / "src"]
    done = subprocess.run(command, capture_output=True, text=True)
    return done.returncode, done.stderr.strip()


@pytest.mark.parametrize(
    "b, circle",
    [
        ("use super::a::A;", "a imports b imports a"),
        ("use crate::{other::{X, Y}, m::{a::A}};", "a imports b imports a"),
        ("fn f() { super::a::g() }", "a imports b imports a"),
        ("use super::A;", "a imports b imports mod.rs imports a"),
    ],
)
def test_a_circle_is_named(tmp_path, b, circle):
    status, message = check(tmp_path, {"m/a.rs": "use super::b::B;", "m/b.rs": b})
    assert (status, message) == (1, f"src/m: {circle}")


def test_a_subfolder_is_one_module(tmp_path):
    files = {"m/a.rs": "use super::b::B;", "m/b/mod.rs": "mod c;", "m/b/c.rs": "use crate::m::a;"}
    assert check(tmp_path, files) == (1, "src/m: a imports b imports a")


@pytest.mark.parametrize(
    "b",
    [
        "// use super::a::A;",
        'const TEXT: &str = r#"" super::a "#;',
        "#[cfg(test)]\nmod tests {\n    use crate::m::a::A;\n}\n",
    ],
)
def test_comments_strings_and_tests_import_nothing(tmp_path, b):
    assert check(tmp_path, {"m/a.rs": "use super::b::B;", "m/b.rs": b}) == (0, "")
