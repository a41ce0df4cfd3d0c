"""The APIs that the server speaks. Each folder here is one, and declares itself as `DIALECT`.

A dialect translates its bodies to a `GenerationRequest`, and `ReplyEvent`s to its replies.
"""

from importlib import import_module
from pkgutil import iter_modules

from engine.server.endpoint import Dialect, Endpoint


def find_dialects() -> list[Dialect]:
    return [import_module(each.name).DIALECT for each in iter_modules(__path__, f"{__name__}.")]


def endpoints_with_bodies() -> dict[str, Endpoint]:
    """By path."""
    return {x.path: x for dialect in find_dialects() for x in dialect.endpoints if x.body}
