#!/usr/bin/env python3
"""Fails if the modules in any one folder of `src` import each other in a circle.

A subfolder counts as one module, and so does the folder's own `mod.rs`. Paths count as they are
written: `super::Name` is an import from `mod.rs`, even if `mod.rs` only re-exports that name.
Tests may import anything.
"""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from graphlib import CycleError, TopologicalSorter
from pathlib import Path

Module = tuple[str, ...]

ROOT_FILE = "mod.rs"
COMMENT_OR_LITERAL = re.compile(
    r"""//[^\n]*|\br(\#*)".*?"\1|"(?:\\.|[^"\\])*"|'(?:\\.[^']*|[^'\\])'""", re.DOTALL
)
# rustfmt puts the brace that closes a top-level module in the first column.
INLINE_TESTS = re.compile(r"^#\[cfg\(test\)\]\n(?:pub )?mod \w+ \{.*?^\}", re.DOTALL | re.MULTILINE)
TEST_FILE = re.compile(r"#\[cfg\(test\)\]\n(?:pub )?mod (\w+);")


def read_modules(src: Path) -> dict[Module, str]:
    """The code of each module, without comments, literals and tests."""
    modules = {}
    for file in src.rglob("*.rs"):
        name = file.relative_to(src).with_suffix("").parts
        code = COMMENT_OR_LITERAL.sub("", file.read_text())
        modules[name[:-1] if file.stem in ("mod", "lib") else name] = INLINE_TESTS.sub("", code)
    tests = [(*name, test) for name, code in modules.items() for test in TEST_FILE.findall(code)]
    return {
        name: code
        for name, code in modules.items()
        if not any(name[: len(test)] == test for test in tests)
    }


def written_paths(code: str) -> Iterator[Module]:
    """Every path in the code. `a::{b, c::d}` gives `a::b` and `a::c::d`."""
    prefixes: list[Module] = [()]
    for path, opens, closes in re.findall(r"(\w+(?:::\w+)*)(::\{)?|(\})", code):
        if closes:
            prefixes = prefixes[:-1] or [()]
        elif opens:
            prefixes.append((*prefixes[-1], *path.split("::")))
        elif prefixes[-1] or "::" in path:
            yield (*prefixes[-1], *path.split("::"))


def resolve(path: Module, importer: Module, modules: dict[Module, str]) -> Module:
    """The module that a path leads into. A path to another crate stays in the importer."""
    module = importer
    for part in path:
        if part == "crate":
            module = ()
        elif part == "super":
            module = module[:-1]
        elif (*module, part) in modules:
            module = (*module, part)
        elif part != "self":
            break
    return module


def circles(src: Path) -> Iterator[str]:
    modules = read_modules(src)
    folders: dict[Module, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for importer, code in modules.items():
        for imported in {resolve(path, importer, modules) for path in written_paths(code)}:
            pairs = enumerate(zip((*importer, ROOT_FILE), (*imported, ROOT_FILE), strict=False))
            if parting := next(((depth, a, b) for depth, (a, b) in pairs if a != b), None):
                depth, source, target = parting
                folders[importer[:depth]][source].add(target)
    for folder, imports in sorted(folders.items()):
        try:
            TopologicalSorter({name: sorted(imports[name]) for name in sorted(imports)}).prepare()
        except CycleError as error:
            yield f"{'/'.join((src.name, *folder))}: {' imports '.join(reversed(error.args[1]))}"


if __name__ == "__main__":
    found = list(circles(Path(sys.argv[1]) if sys.argv[1:] else Path(__file__).parents[1] / "src"))
    sys.exit("\n".join(found) or None)
