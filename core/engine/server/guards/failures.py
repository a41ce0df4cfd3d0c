"""Why a request failed, in one line that is fit for the log.

An error's message is for the request's sender, and may repeat what they sent. It does so in
quotes, in the path of a field, or in what a chat template or a grammar's compiler raised. The log
gets the rest.
"""

import re
from collections.abc import Collection, Iterator
from functools import cache
from typing import Any, get_args

from engine.server.dialects import find_dialects
from engine.server.errors import ApiError
from engine.server.models.served import Models
from engine.server.protocol.base import Object
from engine.server.service import Service

_HIDDEN = "..."
_MOST_CHARACTERS = 500
# As `repr` writes a string. A message that was cut short may lack the closing quote.
_QUOTED = re.compile(r"""(?<!\w)b?(['"])((?:(?!\1)[^\\]|\\.?)*)(?:\1|$)""", re.DOTALL)
_RAISED = re.compile(r"(?<=chat template refused these messages: ).*", re.DOTALL)
_BARE = re.compile(r"(Invalid type|Unknown format): .*")  # llguidance quotes neither.
_DRAWING = re.compile(r"(?<=regex parse error:)\n.*\nerror:", re.DOTALL)  # Of the pattern.
_PATH_PART = re.compile(r"([^.\[]*)((?:\[\d+\])*)(?:\.|$)")


def reason_for_log(error: ApiError, served: Models | Service) -> str:
    known = _protocol_words() | set(served.names)
    message, field = error.message, ""
    if error.param:
        message = message.removeprefix(f"{error.param}: ")
        field = f" in {_known_path(error.param, known)}"
    message = _RAISED.sub(lambda raised: _written_in(served.template, raised[0]), message)
    message = _BARE.sub(rf"\1: {_HIDDEN}", _DRAWING.sub("", message))
    message = _QUOTED.sub(lambda text: text[0] if text[2] in known else f"'{_HIDDEN}'", message)
    line = message.partition("\n")[0][:_MOST_CHARACTERS]  # Further lines quote a grammar.
    plain = "".join(each if each.isprintable() else ascii(each)[1:-1] for each in line)
    return f"{error.code}{field}: {plain}"


def _known_path(path: str, known: Collection[str]) -> str:
    """A field's path, up to the first key that the client made up."""
    parts: list[str] = []
    at = 0
    while at < len(path):
        if not (part := _PATH_PART.match(path, at)) or part[1] not in known:
            return ".".join([*parts, "?"])
        parts.append(part[1] + part[2])
        at = part.end()
    return ".".join(parts)


def _written_in(template: str, text: str) -> str:
    """The first words of a text, as far as they are the template's own."""
    ends = (word.end() for word in re.finditer(r"\S+", text[:_MOST_CHARACTERS]))
    end = max((end for end in ends if text[:end] in template), default=0)
    return text if end == len(text.rstrip()) else f"{text[:end]} {_HIDDEN}".lstrip()


@cache
def _protocol_words() -> frozenset[str]:
    """The names of all fields, and the fixed values that they take."""
    find_dialects()  # Their bodies are the subclasses.
    return frozenset(_words_of(Object))


def _words_of(kind: type[Object]) -> Iterator[str]:
    yield from kind.refused
    for name, field in kind.model_fields.items():
        yield field.alias or name
        yield from _literals(field.annotation)
    for subclass in kind.__subclasses__():
        yield from _words_of(subclass)


def _literals(annotation: Any) -> Iterator[str]:
    for argument in get_args(annotation):
        yield from [argument] if isinstance(argument, str) else _literals(argument)
