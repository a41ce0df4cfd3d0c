"""Dataclass fields as settings. Flags, the config file and Python arguments share these checks."""

import json
import logging
import operator
import os
import re
import reprlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import MISSING, dataclass, fields
from difflib import get_close_matches
from fractions import Fraction
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, Union, get_args, get_origin, get_type_hints

from engine.discovery.vllm import INSTEAD, NEEDLESS
from engine.plugin import EngineError, Platform

_BOUNDS = {"gt": "more than", "ge": "at least", "lt": "less than", "le": "at most"}
_BYTES = {"": 1, "b": 1} | {
    prefix + suffix: base**power
    for power, prefix in enumerate("kmgt", start=1)
    for suffix, base in (("", 1024), ("i", 1024), ("ib", 1024), ("b", 1000))
}
_COUNTS = {"": 1, "k": 1000, "K": 1024}  # As vLLM reads `--max-model-len 32k`.
_SYNONYMS = {
    **dict.fromkeys(("float", "fp32"), "float32"),
    **dict.fromkeys(("half", "fp16"), "float16"),
    "bf16": "bfloat16",
}
_QUANTITY = re.compile(r"([-+]?[0-9]+(?:_[0-9]+)*(?:\.[0-9]+)?)\s*([A-Za-z]*)")


@dataclass(frozen=True)
class Setting:
    """One thing that the user can set."""

    name: str
    kind: type
    """bool, int, float, str, Path or dict. An int named `*_bytes` takes sizes such as 2G."""
    default: Any
    """`dataclasses.MISSING` if the user must give it."""
    help: str
    bounds: Mapping[str, float]
    choices: tuple[Any, ...] = ()
    optional: bool = False
    collection: type | None = None
    """tuple or list, if it holds several values."""

    @property
    def flag(self) -> str:
        return "--" + self.name.replace("_", "-")

    @property
    def is_size(self) -> bool:
        return self.kind is int and self.name.endswith("_bytes")

    @property
    def accepts(self) -> str:
        """The values that it takes, in words."""
        if self.choices:
            return "one of " + ", ".join(map(str, self.choices))
        if self.is_size:
            return "a size such as 2G or 512MiB"
        if self.kind is dict:
            return 'a JSON object, such as {"key": 1}'
        nouns = {bool: "true or false", int: "a whole number", float: "a number", Path: "a path"}
        limits = " and ".join(f"{_BOUNDS[key]} {limit:.15g}" for key, limit in self.bounds.items())
        return nouns.get(self.kind, "text") + (f", {limits}" if limits else "")

    def parse(self, value: object) -> Any:
        """Check a value, given as text or in its own type, and return it in its own type."""
        if self.optional and (value is None or self._means_none(value)):
            return None
        if self.collection is None:
            return self._parse_one(value)
        items = value if isinstance(value, list | tuple) else [value]
        return self.collection(self._parse_one(item) for item in items)

    def _means_none(self, value: object) -> bool:
        if not isinstance(value, str) or "none" in self.choices:
            return False
        free_text = self.kind in (str, Path) and not self.choices
        return not free_text and value.strip().lower() == "none"

    def _parse_one(self, value: object) -> Any:
        from pydantic import FiniteFloat, TypeAdapter  # Help and Tab do without it.

        kind: Any = Literal[self.choices] if self.choices else self.kind
        adapter: TypeAdapter[Any] = TypeAdapter(FiniteFloat if kind is float else kind)
        with suppress(ValueError, TypeError, LookupError, RecursionError):
            result = adapter.validate_python(self._normalise(value))
            # Pydantic takes no bound on an int that is not itself one, such as 0.5 or infinity.
            if all(getattr(operator, key)(result, limit) for key, limit in self.bounds.items()):
                return result
        shown = "empty" if value is None or value == "" else reprlib.repr(value)
        message = f"{self.name} ({self.flag}) is {shown}, but must be {self.accepts}."
        advice = isinstance(value, str) and INSTEAD.get(f"{self.name}={value.strip().lower()}")
        raise EngineError(f"{message} {advice}" if advice else message)

    def _normalise(self, value: object) -> object:
        """Rewrite the spellings that pydantic does not read, and refuse what it would misread."""
        if self.choices:
            word = _word(value).removeprefix("torch.")
            by_word = {_word(choice): choice for choice in self.choices}
            return by_word.get(word, _SYNONYMS.get(word))
        if isinstance(value, bool | bytes) and self.kind is not bool:
            raise TypeError
        if not isinstance(value, str | os.PathLike):
            return value
        if not (text := value.strip() if isinstance(value, str) else os.fspath(value)):
            raise ValueError
        if self.kind is int:
            return _quantity(text.lower(), _BYTES) if self.is_size else _quantity(text, _COUNTS)
        if self.kind is dict:
            return json.loads(text)
        return os.path.expanduser(text) if self.kind is Path else text


def _word(value: object) -> str:
    return str(value).strip().lower().replace("-", "_")


def _quantity(text: str, units: Mapping[str, int]) -> int:
    if not (match := _QUANTITY.fullmatch(text)):
        raise ValueError
    number, scale = match[1], units[match[2]]
    if scale == 1 and "." in number.removesuffix(".0"):  # 1.000 may mean a thousand.
        raise ValueError
    return int(Fraction(number) * scale)


def settings_of(cls: type, prefix: str = "") -> list[Setting]:
    """A dataclass's `setting` fields. Raises TypeError for one that cannot be a flag."""
    hints = get_type_hints(cls)
    found = []
    for field in fields(cls):
        if "help" not in field.metadata:
            continue
        bounds = {key: limit for key, limit in field.metadata.items() if key in _BOUNDS}
        default = field.default if field.default_factory is MISSING else field.default_factory()
        members = _members(hints[field.name])
        optional = NoneType in members
        members = [member for member in members if member is not NoneType]
        collection = None
        if len(members) == 1 and get_origin(members[0]) in (tuple, list):
            collection, members = get_origin(members[0]), _members(get_args(members[0])[0])
        choices: tuple[Any, ...] = ()
        if all(get_origin(member) is Literal for member in members):
            choices, members = tuple(c for member in members for c in get_args(member)), [str]
        members = [get_origin(member) or member for member in members]
        if len(members) != 1 or members[0] not in (bool, int, float, str, Path, dict):
            raise TypeError(
                f"{cls.__name__}.{field.name} has the type {hints[field.name]}, but a setting is a "
                "bool, int, float, str, Path, dict or Literal, a tuple of one, or that or None"
            )
        name, help = prefix + field.name, field.metadata["help"]
        found.append(
            Setting(name, members[0], default, help, bounds, choices, optional, collection)
        )
    return found


def options_of(platform: Platform) -> list[Setting]:
    """A platform's options, under the names that users give them."""
    return settings_of(platform.options, f"{platform.name}_") if platform.options else []


def _members(hint: Any) -> list[Any]:
    return list(get_args(hint)) if get_origin(hint) in (Union, UnionType) else [hint]


def check_settings(settings: Iterable[Setting], given: Mapping[str, object]) -> dict[str, Any]:
    """Return the given values in their own types. A name that is not a setting's is an error."""
    known = {setting.name: setting for setting in settings}
    for name in given:
        if name not in known:
            raise EngineError(
                f"There is no setting {name!r}. "
                + (suggestion(name, known) or "`engine doctor --help` lists the engine's.")
            )
    return {name: known[name].parse(value) for name, value in given.items()}


def is_needless(name: str, value: object = True) -> bool:
    """Whether a name that is none of ours is vLLM's, and can be skipped. Raises with advice."""
    positive = name.removeprefix("no_")
    if positive in NEEDLESS:
        on = Setting(name, bool, None, "", {}, optional=True).parse(value)
        name = positive if on is None or on == (name == positive) else f"no_{positive}"
    flag = "--" + name.replace("_", "-")
    title = f"vLLM's {positive}{'' if name == positive else '=False'} ({flag})"
    if advice := INSTEAD.get(name) or INSTEAD.get(positive):
        raise EngineError(f"There is no setting like {title}. {advice}")
    if note := NEEDLESS.get(positive):
        logging.getLogger("engine").warning("%s changes nothing here. %s", title, note)
    return bool(note)


def suggestion(word: str, known: Iterable[str]) -> str:
    """A question that offers the nearest known word, or "" if none is near."""
    nearest = get_close_matches(word, list(known), n=1)
    return f"Did you mean {nearest[0]!r}?" if nearest else ""
