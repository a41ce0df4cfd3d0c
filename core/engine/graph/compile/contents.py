"""Looking into a model without running it, so that a warm start can name its weights and tell
whether it has changed."""

import hashlib
import sys
from collections import OrderedDict, deque
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from functools import partial
from types import CellType, FunctionType, MethodType, ModuleType, SimpleNamespace
from typing import Any

from numpy import ndarray
from torch import Tensor

from engine.graph.digests import stable
from engine.plugin import Attention, Communicator, Weight

Operand = Tensor | Weight | Attention | Communicator
"""What compiled code takes by reference. All else that a model holds becomes part of the code."""

_SCALARS = (str, int, float, bool, bytes, type(None))


@dataclass(frozen=True)
class Contents:
    operands: Mapping[str, Operand]
    """By their paths from the root."""
    digest: str
    """Of its structure, its numbers and its operands' types. Not of the weights' values."""
    modules: frozenset[str]
    """Where its classes and functions are defined."""


def contents_of(root: object) -> Contents:
    """Walk all that can be reached through attributes, containers and closures."""
    operands: dict[str, Operand] = {}
    modules: set[str] = set()
    digest, queue = hashlib.sha256(), deque([("model", root)])
    seen: dict[int, tuple[str, object]] = {}  # It keeps each alive, so that no id is used again.
    while queue:
        path, item = queue.popleft()
        if type(item) in _SCALARS:
            text = repr(item)
        elif id(item) in seen:
            text = seen[id(item)][0]
        else:
            if not isinstance(item, tuple):  # Whether equal tuples are one object is chance.
                seen[id(item)] = path, item
            text = _describe(item)
            modules.update(_modules_of(item))
            if isinstance(item, Operand):
                operands[path] = item
            else:
                queue.extend((f"{path}.{name}", part) for name, part in _parts(item))
        digest.update(f"{path}={text}\n".encode(errors="backslashreplace"))
    return Contents(operands, digest.hexdigest()[:20], frozenset(modules))


def is_standard(module: str) -> bool:
    return module.partition(".")[0] in sys.stdlib_module_names


def _modules_of(item: Any) -> list[str]:
    if isinstance(item, ModuleType):
        return [item.__name__]
    if isinstance(item, FunctionType):  # A decorator may have changed its `__module__`.
        return [item.__globals__.get("__name__", "builtins")]
    return [each.__module__ for each in (item if isinstance(item, type) else type(item)).__mro__]


def _describe(item: Any) -> str:
    kind = type(item).__qualname__
    match item:
        case Tensor():
            return f"{item.dtype} {tuple(item.shape)} {item.stride()}"
        case Weight():
            return f"{kind} {item.format} {item.shape} {[_describe(t) for t in item.tensors]}"
        case Attention():
            return f"{kind} {item.spec}"
        case Communicator():
            return f"{kind} {item.group.rank} of {item.group.size}"
        case ndarray():
            return f"{item.dtype} {item.shape} {hashlib.sha256(item.tobytes()).hexdigest()}"
        case FunctionType():
            return f"{item.__code__.co_qualname}:{item.__code__.co_firstlineno}"
        case ModuleType():
            return item.__name__
        case set() | frozenset():
            return repr(sorted(stable(repr(each)) for each in item))
        case list() | tuple() | Mapping() | partial() | MethodType() | CellType():
            return kind
    return kind if _attributes(item) else stable(repr(item))


def _parts(item: Any) -> Iterator[tuple[object, object]]:
    match item:
        case list() | tuple():
            yield from enumerate(item)
        case Mapping():
            for place, (key, value) in enumerate(item.items()):
                if not isinstance(key, str) and not isinstance(item, OrderedDict):
                    yield f"key{place}", key  # torch numbers hooks through the whole process.
                yield key if isinstance(key, str) else place, value
        case FunctionType():
            yield from zip(item.__code__.co_freevars, item.__closure__ or (), strict=True)
            yield "defaults", (item.__defaults__, item.__kwdefaults__)
        case CellType() if item != CellType():
            yield "cell", item.cell_contents
        case MethodType():
            yield from (("self", item.__self__), ("function", item.__func__))
        case partial():
            yield from (("func", item.func), ("args", item.args), ("keywords", item.keywords))
    yield from _attributes(item).items()


def _attributes(item: Any) -> dict[str, Any]:
    """The standard library's objects are not entered: a logger leads to the whole process."""
    kind = type(item)
    if isinstance(item, type) or (is_standard(kind.__module__) and kind is not SimpleNamespace):
        return {}
    slots = (name for each in kind.__mro__ for name in vars(each).get("__slots__", ()))
    found = {name: getattr(item, name, None) for name in slots if not name.startswith("__")}
    return found | getattr(item, "__dict__", {})
