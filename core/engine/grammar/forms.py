"""The forms that the server asks for, beside those of `StructuredOutputsParams`."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from engine.grammar.patterns import Spelling
from engine.inputs.params import StructuredOutputsParams


class LenientJson(StructuredOutputsParams):
    """A schema whose keywords are enforced if they can be, and otherwise passed over."""


@dataclass(frozen=True)
class Field:
    """The patterns around an argument of one of these JSON types. A string stands between them as
    it is. With no `close`, the value is a literal that shows its own end."""

    open: str
    close: str
    types: tuple[str, ...]


@dataclass(frozen=True)
class Pairs:
    """Arguments that are written one by one, as in `<arg=city>Rome</arg>` or `city="Rome"`."""

    fields: tuple[Field, ...]
    separator: str = ""
    nested: Literal["json", "literals", "tags"] = "json"
    """How arrays and objects are written. Literals are Python's, or have keys without quotes."""
    quote: str = ""
    """A tag that literals have on both sides of a string."""


@dataclass(frozen=True)
class Arguments:
    """A tool's arguments, in any order. Only a strict tool's schema can be refused."""

    tool: str
    schema: Mapping[str, Any]
    strict: bool
    pairs: tuple[Pairs, Spelling] | None = None  # Otherwise they are a JSON object.


Part = StructuredOutputsParams | Arguments


@dataclass(frozen=True, kw_only=True)
class ComposedForm(StructuredOutputsParams):
    """A Lark `grammar` that leaves some of its rules to be written from `parts`."""

    parts: Mapping[str, Part]

    def __post_init__(self) -> None:
        pass


def is_users_grammar(form: Part | None) -> bool:
    """Whether it has a regex, a grammar or choices that a user wrote."""
    if isinstance(form, ComposedForm):
        return any(map(is_users_grammar, form.parts.values()))
    return isinstance(form, StructuredOutputsParams) and form.json is None and not form.json_object
