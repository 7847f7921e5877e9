"""Renders a chat template as transformers does, in Jinja's sandbox and within limits on time and size."""

import json
import re
import time
from collections.abc import Iterable, Iterator, Mapping
from contextvars import ContextVar
from datetime import datetime, timedelta
from functools import lru_cache, partial
from typing import Any, NoReturn

import jinja2
from jinja2 import meta, nodes
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from qnn_llama.errors import UsageError

MAX_SECONDS = 2  # of processor time; real templates take milliseconds
MAX_CHARACTERS = 6 * 2**20
_EPOCH = datetime(1970, 1, 1)
_MAX_INTEGER_BITS = 4096
# Methods and filters that take the size of their result as a number.
_PADDING = {"center", "ljust", "rjust", "zfill", "expandtabs", "indent", "batch", "slice"}

_deadline: ContextVar[float] = ContextVar("deadline")


class RunawayTemplate(UsageError):
    def __init__(self, cause: str) -> None:
        super().__init__(
            f"The model's chat template {cause}. Shorten the messages, or correct the template "
            "(chat_template.jinja, or chat_template in tokenizer_config.json)."
        )


def wall_clock() -> int:
    """Seconds from 1970 to what the clock on the wall shows. It has no zone, so travel changes no stored date."""
    return int((datetime.now() - _EPOCH).total_seconds())


def as_datetime(date: int) -> datetime:
    """Of a reading of wall_clock."""
    return _EPOCH + timedelta(seconds=date)


def _strftime(date: datetime, form: str) -> str:
    """Templates are written for glibc, whose %-d Windows refuses."""

    def unpadded(found: re.Match[str]) -> str:
        return str(int(date.strftime(f"%{found[1]}"))) if found[1] else found[0]

    return date.strftime(re.sub(r"%%|%-([deHIjmMSUWy])", unpadded, form))


def render(source: str, variables: Mapping[str, Any], now: datetime | None = None) -> str:
    """`now` is the time that the template's strftime_now prints, by default the present."""
    _deadline.set(time.thread_time() + MAX_SECONDS)
    parts, length = [], 0
    try:
        template = _compiled(source)
        for part in template.generate(
            {"strftime_now": partial(_strftime, now or datetime.now()), **variables}
        ):
            parts.append(part)
            _check_size(length := length + len(part))
    except RunawayTemplate:
        raise
    except jinja2.TemplateSyntaxError as error:
        raise UsageError(
            f"The model's chat template has a mistake in line {error.lineno}: {error}. Correct it."
        ) from error
    except Exception as error:  # a template is a program, and may fail in any way
        raise UsageError(
            f"The model's chat template refused the messages ({error}). Change them to suit it."
        ) from error
    return "".join(parts)


def variables_of(source: str) -> set[str]:
    """The names that a template reads from its caller."""
    try:
        return meta.find_undeclared_variables(_compiled(source).environment.parse(source))
    except jinja2.TemplateSyntaxError:  # rendering reports it
        return set()


@lru_cache(maxsize=8)
def _compiled(source: str) -> jinja2.Template:
    # The optimizer would work out constant expressions while compiling, outside the limits.
    sandbox = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, optimized=False, extensions=[loopcontrols, _GenerationBlock]
    )
    sandbox.filters |= {"tojson": _to_json, "_timed": _timed, "_bounded": _bounded}
    del sandbox.globals["lipsum"]
    sandbox.globals["raise_exception"] = _raise
    tree = _AddLimits().visit(sandbox.parse(source))
    return sandbox.from_string(tree.set_environment(sandbox))


class _GenerationBlock(Extension):
    """{% generation %} marks replies for training. Here it only prints its body."""

    tags = {"generation"}  # noqa: RUF012 (Jinja's own declaration)

    def parse(self, parser: Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True), lineno=line)


class _Sandbox(ImmutableSandboxedEnvironment):
    """Checks what a call or an operator is about to build, since afterwards is too late."""

    intercepted_binops = frozenset({"+", "*", "**"})

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        if getattr(function, "__name__", "") in _PADDING:
            _check_size(sum(map(_size, args)))
        return _bounded(context, super().call(context, function, *args, **kwargs))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if isinstance(left, int) and isinstance(right, int):
            if left.bit_length() * (right if operator == "**" else 1) > _MAX_INTEGER_BITS:
                raise RunawayTemplate(f"builds a number of over {_MAX_INTEGER_BITS} bits")
            return super().call_binop(context, operator, left, right)
        _check_size(_size(left) * _size(right) if operator == "*" else _size(left) + _size(right))
        return super().call_binop(context, operator, left, right)


class _AddLimits(NodeTransformer):
    """Jinja's sandbox has no hook for loops, filters or `~`, so their values go through filters of ours."""

    def generic_visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        node = super().generic_visit(node)
        if isinstance(node, nodes.For):
            node.iter = _through("_timed", node.iter)
        if isinstance(node, nodes.Filter) and node.name in _PADDING:
            node.args = [_through("_bounded", argument, nodes.Const(True)) for argument in node.args]
        return _through("_bounded", node) if isinstance(node, nodes.Filter | nodes.Concat) else node


def _through(name: str, node: nodes.Node, *arguments: nodes.Expr) -> nodes.Filter:
    return nodes.Filter(node, name, list(arguments), [], None, None, lineno=node.lineno)


@jinja2.pass_context
def _timed(_: Context, items: Iterable[Any]) -> Iterator[Any]:
    for item in items:
        _check_time()
        yield item


@jinja2.pass_context
def _bounded(_: Context, value: Any, is_width: bool = False) -> Any:
    _check_time()
    if is_width or not isinstance(value, int):
        _check_size(_size(value))
    return value


def _size(value: Any) -> int:
    return len(value) if isinstance(value, str | list | tuple) else value if isinstance(value, int) else 0


def _check_size(size: int) -> None:
    if size > MAX_CHARACTERS:
        raise RunawayTemplate(f"builds a text of over {MAX_CHARACTERS:,} characters")


def _check_time() -> None:
    if time.thread_time() > _deadline.get():
        raise RunawayTemplate(f"runs for over {MAX_SECONDS} seconds")


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which isn't what models were trained on."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)
