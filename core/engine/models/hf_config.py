"""Checked reading of config.json, and of the JSON files beside it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, TypeVar

from engine.plugin import EngineError

T = TypeVar("T")

_MOST_LAYERS = 4096


def read_json(path: Path, kind: type[dict[str, Any] | list[Any]] = dict) -> Any:
    """The object or the list in a file; an empty one if there is no such file."""
    if not path.exists():
        return kind()
    fix = "Mend the file, or download it again."
    try:
        content = json.loads(path.read_text(encoding="utf-8-sig"))
    except (OSError, ValueError, RecursionError) as error:
        raise EngineError(f"{path} cannot be read as JSON ({error}). {fix}") from error
    if not isinstance(content, kind):
        what = "object" if kind is dict else "list"
        raise EngineError(f"{path} does not hold a JSON {what}. {fix}")
    return content


class HfConfig:
    """A null counts as a missing key. A missing key with no default is an error."""

    def __init__(self, values: Mapping[str, Any], file: str = "The model's config.json") -> None:
        self.values = values
        self._file = file
        self._values = {key: value for key, value in values.items() if value is not None}

    def with_defaults(self, **defaults: Any) -> HfConfig:
        """Fill in the keys that the file leaves out. A null in it stays, and turns one off."""
        return HfConfig({**defaults, **self.values}, self._file)

    def with_values(self, **values: Any) -> HfConfig:
        """With these keys set, whatever the file says."""
        return HfConfig({**self.values, **values}, self._file)

    def has(self, key: str) -> bool:
        return key in self._values

    def get(self, key: str, default: Any = None) -> Any:
        """A value that the caller checks."""
        return self._values.get(key, default)

    def count(self, key: str, default: int | None = None, least: int = 1) -> int:
        value = self._values.get(key, default)
        if type(value) is not int or value < least:
            self.refuse(key, f"it must be a whole number, {least} or more")
        return value

    def count_or_none(self, key: str) -> int | None:
        return self.count(key) if self.has(key) else None

    def number_or_none(self, key: str) -> float | None:
        return self.number(key) if self.has(key) else None

    def amount(self, key: str, default: float | None = None) -> float:
        """A number that may be 0 or infinite."""
        value: Any = self._values.get(key, default)
        if value == {"__float__": "Infinity"}:  # as transformers 5 writes it
            value = math.inf
        if type(value) not in (int, float) or not value >= 0:
            self.refuse(key, "it must be a number, 0 or more")
        return float(value)

    def number(self, key: str, default: float | None = None) -> float:
        value: Any = self._values.get(key, default)
        if type(value) not in (int, float) or not 0 < value < math.inf:
            self.refuse(key, "it must be a number above 0")
        return float(value)

    def flag(self, key: str, default: bool) -> bool:
        value = self._values.get(key, default)
        if not isinstance(value, bool):
            self.refuse(key, "it must be true or false")
        return value

    def text(self, key: str) -> str | None:
        value = self._values.get(key)
        if not isinstance(value, str | None):
            self.refuse(key, "it must be a string")
        return value

    def choice(self, key: str, choices: Mapping[str, T], default: str | None = None) -> T:
        value = self.text(key) or default
        if value is None or value not in choices:
            self.refuse(key, f"engine implements {', '.join(choices)}")
        return choices[value]

    def section(self, key: str) -> dict[str, Any]:
        value = self._values.get(key, {})
        if not isinstance(value, dict):
            self.refuse(key, "it must be an object")
        return value

    def nested(self, key: str) -> HfConfig:
        return HfConfig(self.section(key), self._file)

    def layer_count(self, key: str = "num_hidden_layers") -> int:
        if (count := self.count(key)) > _MOST_LAYERS:
            self.refuse(key, f"engine takes at most {_MOST_LAYERS} layers")
        return count

    def dtype(self) -> str | None:
        return self.text("dtype") or self.text("torch_dtype")  # Its name in transformers 4.

    def each(
        self,
        key: str,
        length: int | None,
        read: Callable[[HfConfig, str], T],
        default: Sequence[Any] | None = None,
    ) -> list[T]:
        """A list, with each item checked by `read`, such as `HfConfig.count`."""
        items = self._values.get(key, default)
        if not isinstance(items, list | tuple | range) or length not in (None, len(items)):
            self.refuse(key, "it must be a list" + (f" of {length} items" if length else ""))
        named = {f"{key}[{index}]": item for index, item in enumerate(items)}
        return [read(HfConfig(named, self._file), name) for name in named]

    def indices(self, key: str, default: Sequence[int] | None = None) -> list[int]:
        return self.each(key, None, lambda item, name: item.count(name, least=0), default)

    def require(self, key: str, only: object) -> None:
        """Refuse a key that changes the architecture, unless it has the one implemented value."""
        if self._values.get(key, only) != only:
            self.refuse(key, "engine does not implement that")

    def refuse(self, key: str, why: str) -> NoReturn:
        found = f"{key} = {self._values[key]!r:.80}" if key in self._values else f"no {key}"
        raise EngineError(
            f"{self._file} has {found}, but {why}. "
            "Use another model, or mend the file if the value is wrong."
        )
