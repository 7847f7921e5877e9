"""Neither language has an import circle, between files or between folders, and no folder is crowded."""

import ast
import re
from collections import Counter, defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


def python_imports():
    """By module, as a tuple of names. Imports in functions and under TYPE_CHECKING count."""
    paths = [p for top in ("qnn_llama", "quantizers", "runner") for p in (ROOT / top).rglob("*.py")]
    files = {
        tuple(n for n in p.relative_to(ROOT).with_suffix("").parts if n not in ("qnn_llama", "__init__")): p
        for p in paths
        if "native/target" not in p.as_posix()
    }
    imports = {module: set() for module in files}
    for module, path in files.items():
        for node in ast.walk(ast.parse(path.read_text("utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.split(".")[0] == "qnn_llama":
                package = tuple(node.module.split(".")[1:])
                imports[module] |= {named((*package, each.name), files) for each in node.names}
    return imports


def rust_imports():
    """Likewise for the library. Declaring a child with `mod` is no import of it."""
    source = ROOT / "runner/native/src"
    files = {
        tuple(n for n in p.relative_to(source).with_suffix("").parts if n not in ("mod", "lib")): p
        for p in source.rglob("*.rs")
        if "bin" not in p.relative_to(source).parts
    }
    imports = {module: set() for module in files}
    for module, path in files.items():
        code = re.sub(r"//.*", "", path.read_text("utf-8").partition("#[cfg(test)]")[0])
        for start, rest, group in re.findall(r"(?<![\w:$])(\w+)((?:::\w+)*)(?:::\{([^}]*)\}|::\w+)", code):
            base = {"crate": (), "super": module[:-1]}.get(start, (*module, start))
            for leaf in re.findall(r"(\w+)[\w:]*", group) or [""]:
                imports[module].add(named((*base, *rest.split("::")[1:], leaf), files))
    return imports


def named(path, modules):
    """The module that a path lies in."""
    return next(path[:length] for length in range(len(path), -1, -1) if path[:length] in modules)


@pytest.fixture(scope="module", params=[python_imports, rust_imports])
def imports(request):
    """Without the root, which only names what others define."""
    return {module: targets - {module, ()} for module, targets in request.param().items() if module}


def test_no_files_import_each_other(imports):
    assert sum(map(len, imports.values())) > 2 * len(imports)
    TopologicalSorter(imports).prepare()


def test_no_folders_import_each_other(imports):
    siblings = defaultdict(set)
    for module, targets in imports.items():
        for target in targets:
            depth = next((n for n, (a, b) in enumerate(zip(module, target, strict=False), 1) if a != b), 0)
            if depth:
                siblings[module[:depth]].add(target[:depth])
    TopologicalSorter(siblings).prepare()


def test_no_folder_has_over_15_modules(imports):
    files = [module for module in imports if not any(other[:-1] == module for other in imports)]
    assert [folder for folder, count in Counter(each[:-1] for each in files).items() if count > 15] == []
