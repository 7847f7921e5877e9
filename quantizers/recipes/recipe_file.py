"""Recipes as they are written: the built-in schemes, and a user's --recipe file."""

import json
from collections import Counter
from functools import cache
from importlib import resources
from pathlib import Path
from typing import Any

import yaml
from pydantic import ValidationError

from qnn_llama.errors import UsageError
from qnn_llama.files import user_path
from qnn_llama.quantizers.recipes.rules import Rules

MAX_RECIPE_BYTES = 1 << 20


@cache
def schemes() -> dict[str, Rules]:
    text = resources.files(__package__).joinpath("schemes.yaml").read_text("utf-8")
    return {name: Rules.model_validate(rules) for name, rules in yaml.safe_load(text).items()}


def find_scheme(name: str) -> Rules:
    if name not in schemes():
        raise UsageError(f"There is no scheme {name!r}. Choose from {', '.join(schemes())}.")
    return schemes()[name]


def _once_each(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    """Both parsers would drop the first of two equal keys without a word, and its overrides with it."""
    for key, count in Counter(str(key) for key, _ in pairs).items():
        if count > 1:
            raise UsageError(f"The recipe has {key!r} twice in one mapping. Merge the two, or remove one.")
    return dict(pairs)


class _RecipeLoader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        _once_each([(key.value, value) for key, value in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)


def read_rules(path: Path) -> Rules:
    path = user_path(path)
    if not path.is_file() or path.stat().st_size > MAX_RECIPE_BYTES:
        raise UsageError(f"{path} isn't a recipe: give a YAML or JSON file of at most 1 MB.")
    try:
        if path.suffix.lower() == ".json":
            return Rules.model_validate(json.loads(path.read_bytes(), object_pairs_hook=_once_each))
        written = yaml.load(path.read_bytes(), _RecipeLoader)
        only_comments = written is None and b"#" in path.read_bytes()
        return Rules() if only_comments else Rules.model_validate(written)
    except (yaml.YAMLError, json.JSONDecodeError, UnicodeError, RecursionError) as error:
        raise UsageError(
            f"{path} isn't valid YAML or JSON: {error}\nA pattern that starts with * needs quotes."
        ) from error
    except ValidationError as error:
        first = error.errors()[0]
        raise UsageError(
            f"{path}, at {' > '.join(map(str, first['loc'])) or 'the top'}: {first['msg']}. "
            "A recipe maps `weights` and `activations` to patterns, such as `weights: {layers.0.*: int8}`."
        ) from error
