"""Which settings transformers' code for a text model reads. No other can change what that model computes.

This parses transformers' source. Importing a model takes seconds, and running one would miss the branches not taken.
"""

import ast
import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any

Place = tuple[Path, str]  # a module's file, and a name in it
# Large modules that a model names, and that have no part in its result: loading, faster kernels and docstrings.
_APART = ("modeling_utils", "auto_docstring", "import_utils")
_CONFIG = re.compile(r"(\w+_)?config")
_ROPE = re.compile(r".*rope_param.*")


@dataclass(frozen=True)
class Reads:
    # By key, with the defaults that the code gives it where it is absent.
    settings: dict[str, list[Any]] = field(default_factory=dict)
    rope: set[str] = field(default_factory=set)  # keys of rope_parameters


@cache
def model_reads(config_class: type) -> Reads:
    """Of the model's classes, and of all that they name within transformers."""
    import transformers

    module = config_class.__module__.replace(".configuration_", ".modeling_")
    file = Path(transformers.__file__).parent.joinpath(*module.split(".")[1:]).with_suffix(".py")
    stem = config_class.__name__.removesuffix("Config")
    if f"{stem}Model" not in _definitions(file):
        raise LookupError(f"this release of transformers has no {stem}Model in {file}")
    waiting = [(file, f"{stem}Model"), (file, f"{stem.removesuffix('Text')}ForCausalLM")]
    reads, seen = Reads(), set(waiting)
    while waiting:
        file, name = waiting.pop()
        definition = _definitions(file).get(name)
        nodes = list(_running(definition)) if isinstance(definition, ast.AST) else []
        for node in nodes:
            _record(node, reads)
        named = {(file, node.id) for node in nodes if isinstance(node, ast.Name)}
        new = ({definition} if isinstance(definition, tuple) else named) - seen
        seen |= new
        waiting += new
    _definitions.cache_clear()
    return reads


@cache
def _definitions(file: Path) -> dict[str, ast.AST | Place]:
    """What a module defines, and where it takes its other names from."""
    found: dict[str, ast.AST | Place] = {}
    for node in ast.parse(file.read_bytes()).body if file.is_file() and file.stem not in _APART else ():
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            found[node.name] = node
        elif isinstance(node, ast.Assign | ast.AnnAssign):
            found[ast.unparse(node.targets[0] if isinstance(node, ast.Assign) else node.target)] = node
        elif isinstance(node, ast.ImportFrom) and node.level and node.module:
            source = file.parents[node.level - 1].joinpath(*node.module.split(".")).with_suffix(".py")
            found |= {alias.asname or alias.name: (source, alias.name) for alias in node.names}
    return found


def _running(node: ast.AST) -> Iterator[ast.AST]:
    """Without annotations, and without base classes, which load, save and train a model."""
    yield node
    for name, value in ast.iter_fields(node):
        if name not in ("annotation", "returns", "bases"):
            for child in value if isinstance(value, list) else [value]:
                if isinstance(child, ast.AST):
                    yield from _running(child)


def _record(node: ast.AST, reads: Reads) -> None:
    match node:
        case ast.Attribute(owner, key, ast.Load()) if _is_config(owner):
            reads.settings.setdefault(key, [])
        case ast.Call(ast.Name("getattr" | "hasattr"), [owner, ast.Constant(str(key)), *default]):
            if _is_config(owner):
                constants = [each.value for each in default if isinstance(each, ast.Constant)]
                reads.settings.setdefault(key, []).extend(constants)
        case ast.Subscript(owner, ast.Constant(str(key))) | ast.Call(
            ast.Attribute(owner, "get"), [ast.Constant(str(key)), *_]
        ) if _ROPE.fullmatch(ast.unparse(owner)):
            reads.rope.add(key)


def _is_config(node: ast.AST) -> bool:
    return bool(_CONFIG.fullmatch(getattr(node, "id", None) or getattr(node, "attr", "")))
