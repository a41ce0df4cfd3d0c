"""Jinja as transformers sets it up for chat templates, with a limit on time."""

import json
import time
from collections.abc import Mapping
from datetime import datetime
from typing import Any, NoReturn

from jinja2 import TemplateError, ext, meta, nodes, parser, sandbox

MAX_CPU_SECONDS = 2.0

_CHECK = "_check_time"


class SandboxedTemplate:
    def __init__(self, source: str) -> None:
        """Raises Jinja's `TemplateSyntaxError`."""
        environment = _environment()
        tree = environment.parse(source)
        self.variables = meta.find_undeclared_variables(tree)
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

        return self._template.render({**variables, _CHECK: check})


class _Generation(ext.Extension):
    """`{% generation %}` marks text for training. Here it changes nothing."""

    tags = {"generation"}  # noqa: RUF012 - Jinja's own declaration

    def parse(self, parser: parser.Parser) -> nodes.Node:
        next(parser.stream)
        return nodes.Scope(parser.parse_statements(("name:endgeneration",), drop_needle=True))


def _environment() -> sandbox.ImmutableSandboxedEnvironment:
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, ext.loopcontrols]
    )
    environment.filters["tojson"] = _tojson
    environment.globals["raise_exception"] = _refuse
    environment.globals["strftime_now"] = lambda pattern: datetime.now().strftime(pattern)
    return environment


def _refuse(message: str) -> NoReturn:
    raise TemplateError(message)


def _tojson(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)  # Jinja's escapes HTML.
