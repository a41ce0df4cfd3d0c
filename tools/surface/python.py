"""The Python names that modules export, and every class of ours that those lead to."""

import ast
import inspect
import sys
import textwrap
from collections.abc import Collection, Iterator, Sequence
from dataclasses import MISSING, is_dataclass
from enum import Enum
from functools import cache, cached_property
from types import ModuleType
from typing import Annotated, Any, ForwardRef, Literal, get_args, get_origin

from tools.surface.facts import Fact, marks

_PROTOCOLS = ("call", "iter", "next", "len", "getitem", "enter", "exit")
_SPECIAL = {f"__{a}{name}__" for name in _PROTOCOLS for a in ("", "a")}
_STARS = {inspect.Parameter.VAR_POSITIONAL: "*", inspect.Parameter.VAR_KEYWORD: "**"}


class PythonSurface:
    """Plugins subclass the classes of the `extended` modules, unless they are `@final`.

    The classes named in `given` are only ever made by the engine, so their arguments are private.
    """

    def __init__(
        self,
        modules: Sequence[ModuleType],
        *,
        extended: Collection[ModuleType] = (),
        given: Collection[str] = (),
    ) -> None:
        self._given = given
        self._modules = modules
        self._packages = {module.__name__.partition(".")[0] for module in modules}
        self._exported = {n: getattr(module, n) for module in modules for n in module.__all__}
        self._extended = {name for module in extended for name in module.__all__}
        self._classes: list[type] = []

    def facts(self) -> Iterator[Fact]:
        for module in self._modules:
            for name in module.__all__:
                yield f"export {module.__name__} {name}", []
                yield from self._export(name, getattr(module, name), module.__name__)
        for cls in self._classes:  # It grows as they lead to others.
            yield from self._class(cls)

    def _export(self, name: str, value: Any, module: str) -> Iterator[Fact]:
        subject = f"python {name}"
        if isinstance(value, type):
            self._reach(value)
        elif inspect.isfunction(value):
            yield from self._function(subject, value, "function")
        elif isinstance(value, tuple | frozenset):
            yield subject, ["values", *map(repr, sorted(value))]
        elif get_origin(value):
            yield subject, ["type", *self._contents(value, module)]
        elif isinstance(value, dict):
            yield subject, ["keys", *map(repr, value)]
        else:
            yield subject, [type(value).__name__]

    def _class(self, cls: type) -> Iterator[Fact]:
        subject, exported = f"python {cls.__name__}", self._is_exported(cls)
        bases = [b for b in cls.__mro__[1:] if self._is_exported(b) or _is_builtin(b)]
        frozen = is_dataclass(cls) and cls.__dataclass_params__.frozen  # type: ignore[attr-defined]
        yield subject, ["class", *marks(frozen=frozen), *(f"is {b.__name__}" for b in bases)]
        if issubclass(cls, Enum):
            yield from ((f"{subject} {each.name}", [repr(each.value)]) for each in cls)
            return
        data = is_dataclass(cls) or issubclass(cls, tuple | dict | Exception)
        extended = cls.__name__ in self._extended and not (data or vars(cls).get("__final__"))
        if exported and cls.__name__ not in self._given and not issubclass(cls, dict):
            yield f"{subject} ()", []
            maker = cls.__new__ if issubclass(cls, tuple) else cls.__init__
            if inspect.isfunction(maker):
                yield from self._parameters(f"{subject} ()", maker, cls.__module__, skip=1)
        owners = [base for base in cls.__mro__ if self._is_ours(base)]
        assigned = {name for base in owners for name in _assigned(base)}
        seen: set[str] = set()
        for base in owners:
            hints = _assigned(base) | inspect.get_annotations(base)
            for name in sorted({*vars(base), *hints} - seen):
                if name.startswith("_") and name not in _SPECIAL:
                    continue
                seen.add(name)
                member, value = f"{subject} {name}", vars(base).get(name)
                if _routine(value):
                    protocol = getattr(cls, "_is_protocol", False)
                    abstract = protocol or getattr(value, "__isabstractmethod__", False)
                    yield from self._method(member, value, extended)
                    yield member, marks(abstract=abstract)
                    continue
                yield member, ["attribute", *self._contents(hints.get(name), base.__module__)]
                if issubclass(cls, dict):
                    yield member, marks(required=name in cls.__required_keys__)  # type: ignore[attr-defined]
                elif extended and isinstance(value, frozenset):
                    yield member, ["default set", *map(repr, sorted(value))]
                elif extended and name in vars(base):
                    yield member, [f"default={_show(value)}"]
                elif extended:
                    yield member, marks(required=name not in assigned)

    def _method(self, subject: str, value: Any, extended: bool) -> Iterator[Fact]:
        function = _routine(value)
        if isinstance(value, property | cached_property):
            result = function.__annotations__.get("return")
            yield subject, ["attribute", *self._contents(result, function.__module__)]
            return
        kind = "class method" if isinstance(value, classmethod | staticmethod) else "method"
        yield from self._function(subject, function, kind, 1 - isinstance(value, staticmethod))
        yield subject, marks(overridable=extended and kind == "method")

    def _function(self, subject: str, function: Any, kind: str, skip: int = 0) -> Iterator[Fact]:
        if inspect.iscoroutinefunction(function) or inspect.isasyncgenfunction(function):
            kind = f"async {kind}"
        result = function.__annotations__.get("return")
        yield subject, [kind, *self._contents(result, function.__module__)]
        yield from self._parameters(subject, function, function.__module__, skip)

    def _parameters(self, subject: str, function: Any, module: str, skip: int) -> Iterator[Fact]:
        module = function.__module__ if function.__module__ in sys.modules else module
        for position, each in enumerate([*inspect.signature(function).parameters.values()][skip:]):
            contents = list(self._contents(each.annotation, module))
            if each.kind in _STARS:
                yield f"{subject} {_STARS[each.kind]}", contents
                continue
            traits = [] if each.kind is each.KEYWORD_ONLY else [f"position={position + 1}"]
            traits += marks(keyword=each.kind is not each.POSITIONAL_ONLY)
            traits += [
                "required" if each.default is each.empty else f"default={_show(each.default)}"
            ]
            yield f"{subject} {each.name}", traits + contents

    def _contents(self, hint: Any, module: str) -> Iterator[str]:
        """The `Literal` values and the classes of ours in an annotation."""
        if isinstance(hint, ForwardRef):
            hint = hint.__forward_arg__
        if isinstance(hint, str):
            hint = eval(hint, self._exported | _namespace(module))
        origin, parts = get_origin(hint), hint if isinstance(hint, list) else get_args(hint)
        if origin is Literal:
            yield from map(repr, parts)
            return
        if isinstance(cls := origin or hint, type) and self._is_ours(cls):
            self._reach(cls)
            yield f"of {cls.__name__}"
        for part in parts[:1] if origin is Annotated else parts:
            yield from self._contents(part, module)

    def _reach(self, cls: type) -> None:
        if cls not in self._classes:
            if any(other.__name__ == cls.__name__ for other in self._classes):
                raise ValueError(f"Two public classes are called {cls.__name__}. Rename one.")
            self._classes.append(cls)

    def _is_ours(self, cls: type) -> bool:
        return cls.__module__.partition(".")[0] in self._packages

    def _is_exported(self, cls: type) -> bool:
        return self._exported.get(cls.__name__) is cls


def _is_builtin(cls: type) -> bool:
    return cls.__module__ == "builtins" and cls not in (object, BaseException)


def _routine(value: Any) -> Any:
    """The function behind a method or a property. None for any other value."""
    match value:
        case property():
            return value.fget
        case cached_property():
            return value.func
        case classmethod() | staticmethod():
            return value.__func__
    return value if inspect.isfunction(value) else None


def _show(value: object) -> str:
    """The same in every process."""
    if value is MISSING:
        return "MISSING"
    if isinstance(value, frozenset | set):
        return repr(sorted(value))
    return type(value).__name__ if " at 0x" in repr(value) else repr(value)


@cache
def _namespace(module: str) -> dict[str, Any]:
    """A module's names, with those that it imports for type checkers only."""
    names = dict(vars(sys.modules[module]))
    for node in ast.parse(inspect.getsource(sys.modules[module])).body:
        if isinstance(node, ast.If) and ast.unparse(node.test).endswith("TYPE_CHECKING"):
            exec("\n".join(map(ast.unparse, node.body)), names)
    return names


@cache
def _assigned(cls: type) -> dict[str, str | None]:
    """What its methods set on `self`, with its annotation or that of the argument that it keeps."""
    found: dict[str, ast.expr | None] = {}
    for function in filter(inspect.isfunction, vars(cls).values()):
        if function.__code__.co_filename != inspect.getfile(cls):
            continue  # A library wrote it.
        nodes = list(ast.walk(ast.parse(textwrap.dedent(inspect.getsource(function)))))
        arguments = {node.arg: node.annotation for node in nodes if isinstance(node, ast.arg)}
        for node in nodes:
            match node:
                case ast.AnnAssign(target=ast.Attribute(value=ast.Name(id="self"), attr=name)):
                    found[name] = node.annotation
                case ast.Assign(
                    targets=[ast.Attribute(value=ast.Name(id="self"), attr=name)],
                    value=ast.Name(id=argument),
                ):
                    found[name] = found.get(name) or arguments.get(argument)
                case ast.Attribute(value=ast.Name(id="self"), attr=name, ctx=ast.Store()):
                    found.setdefault(name, None)
    return {name: ast.unparse(hint) if hint else None for name, hint in found.items()}
