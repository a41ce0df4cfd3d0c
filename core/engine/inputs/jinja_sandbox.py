"""Jinja as transformers sets it up for chat templates, with limits on time and size."""

import json
import time
from collections.abc import Iterable, Iterator, Mapping, Sized
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, ext, meta, nodes, parser, sandbox

MAX_CPU_SECONDS = 2.0
MAX_CHARS = 1 << 26

_CHECK = "_check_time"
_MAX_BITS = 1 << 14  # Of an integer. Python refuses to print one so large.


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        """Raises Jinja's `TemplateSyntaxError`."""
        environment = _environment()
        tree = environment.parse(source)
        self.variables = meta.find_undeclared_variables(tree)
        calls = tree.find_all((nodes.Call, nodes.Filter))
        self.removed = list(filter(None, map(_removed_by, calls)))
        """The strings that it replaces with nothing, or splits a text at."""
        # A thread cannot be interrupted, so whatever can repeat begins by looking at the clock.
        repeats: list[Any] = [
            *tree.find_all((nodes.For, nodes.Macro, nodes.CallBlock, nodes.Block))
        ]
        for node in repeats:
            check = nodes.Call(nodes.Name(_CHECK, "load"), [], [], None, None)
            node.body.insert(0, nodes.ExprStmt(check).set_lineno(node.lineno))
        tree.set_environment(environment)
        self._template = environment.from_string(tree)

    def render(self, variables: Mapping[str, Any]) -> str:
        deadline = time.thread_time() + MAX_CPU_SECONDS

        def check() -> None:
            if time.thread_time() > deadline:
                raise TemplateError(
                    f"it took more than {MAX_CPU_SECONDS:g} s. Send fewer messages, or give "
                    "another template with --chat-template."
                )

        return _joined(self._template.generate({**variables, _CHECK: check}))


def _removed_by(node: Any) -> str | None:
    name = node.name if isinstance(node, nodes.Filter) else getattr(node.node, "attr", None)
    match name, [getattr(argument, "value", None) for argument in node.args]:
        case ("replace", [str(text), "", *_]) | ("split", [str(text), *_]):
            return text
    return None


class _Generation(ext.Extension):
    """`{% generation %}` marks text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


class _Sandbox(sandbox.ImmutableSandboxedEnvironment):
    """One product or power can take any time and memory, and a request may give its operands."""

    intercepted_binops = frozenset({"*", "**"})

    def call_binop(self, context: Any, operator: str, left: Any, right: Any) -> Any:
        match left, right:
            case int(), int() if operator == "**":
                too_large = (left.bit_length() - 1) * right > _MAX_BITS
            case int(), int():
                too_large = left.bit_length() + right.bit_length() > _MAX_BITS
            case (Sized() as items, int(times)) | (int(times), Sized() as items):
                too_large = len(items) * times > MAX_CHARS
            case _:
                too_large = False
        if too_large:
            raise TemplateError(f"the result of its `{operator}` would be too large.")
        return super().call_binop(context, operator, left, right)


def _environment() -> _Sandbox:
    environment = _Sandbox(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own escapes HTML."""
    value = list(value) if isinstance(value, Iterator) else value  # What `map` gives.
    encoder = json.JSONEncoder(ensure_ascii=ensure_ascii, **options)
    # Indentation makes a deeply nested value hundreds of times longer than it was in the request.
    return _joined(encoder.iterencode(value)) if encoder.indent else encoder.encode(value)


def _joined(pieces: Iterable[str]) -> str:
    kept, size = [], 0
    for piece in pieces:
        if (size := size + len(piece)) > MAX_CHARS:
            raise TemplateError(
                f"it wrote more than {MAX_CHARS:,} characters. Send fewer messages, or smaller "
                "tools."
            )
        kept.append(piece)
    return "".join(kept)
