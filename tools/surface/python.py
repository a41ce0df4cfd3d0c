"""The Python API as stubs, which griffe reads from the source and compares with a release's."""

import builtins
import re
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import Any

import griffe

from tools.surface.facts import Break

MODULES = {"engine": False, "engine.plugin": True, "engine_triton": True}
"""Each public module, and whether plugins subclass its classes."""

# Only the engine makes these, so their arguments are private.
_RESULTS = re.compile(r"\w+Output|Logprob|RequestMetrics|EngineStats|OutputStream|Tokenizer")
_PRIVATE = re.compile(r"_(?!_a?(init|call|iter|next|len|getitem|enter|exit|version)__)")
_DECORATORS = re.compile(r"abstractmethod|classmethod|staticmethod|final|dataclass")


def stubs(modules: Collection[str], folders: Sequence[Path]) -> dict[str, str]:
    """What each module exports. Nothing is imported."""
    loader = griffe.GriffeLoader(search_paths=folders, allow_inspection=False)
    for package in {module.partition(".")[0] for module in modules}:
        loader.load(package, try_relative_path=False)
    found = [loader.modules_collection[module] for module in modules]
    exported = {name for module in found for name in module.exports}

    def declare(name: str, member: Any, indent: str = "") -> Iterator[str]:
        if member.is_attribute:
            yield f"{indent}{name}: {member.annotation or 'object'}{_value(member)}"
            return
        for decorator in member.decorators:
            if _DECORATORS.fullmatch(short := decorator.callable_path.rpartition(".")[2]):
                yield f"{indent}@{short}{'(frozen=True)' * ('frozen=True' in str(decorator.value))}"
        if member.is_function:
            yield f"{indent}{'async ' * ('async' in member.labels)}def {_signature(member)}: ..."
            return
        bases = {str(base) for each in (member, *member.mro()) for base in each.bases}
        yield f"class {name}({', '.join(sorted(bases & {*exported, *vars(builtins)}))}):"
        for key, each in sorted(member.all_members.items()):
            if not (_PRIVATE.match(key) or (key == "__init__" and _RESULTS.fullmatch(name))):
                yield from declare(key, each, "    ")
        yield "    ..."

    return {
        module.path: "".join(
            f"{line}\n" for name in sorted(module.exports) for line in declare(name, module[name])
        )
        for module in found
    }


def _signature(function: Any) -> str:
    for parameter in function.parameters:
        parameter.default = _default(parameter.default)
    return str(function.signature(return_type=True))


def _value(attribute: Any) -> str:
    if "property" in attribute.labels or attribute.labels == {"instance-attribute"}:
        return " = ..." if attribute.value or "property" in attribute.labels else ""
    return f" = {_default(attribute.value)}" if attribute.value else ""


def _default(value: Any) -> Any:
    """Without the help of a setting."""
    if isinstance(value, griffe.ExprCall) and str(value.function) == "setting":
        return "..." if isinstance(value.arguments[0], griffe.ExprKeyword) else value.arguments[0]
    return value


def python_breaks(old: str, new: str, subclassed: bool) -> Iterator[Break]:
    """Each way in which a program that works with the stub `old` could fail with `new`."""
    head = "from typing import Literal\n"  # Or griffe takes the choices for names of types.
    before, after = (griffe.visit("python", Path("stub.pyi"), head + text) for text in (old, new))
    for found in griffe.find_breaking_changes(before, after):
        values = (found.old_value, found.new_value)
        argument = [each.name for each in values if isinstance(each, griffe.Parameter)][:1]
        yield Break(" ".join([_subject(found.obj), *argument]), found.kind.value.lower())
    for name in (before.members.keys() & after.members.keys()) - {"Literal"}:
        yield from _further_breaks(before[name], after[name], subclassed)


def _further_breaks(old: Any, new: Any, subclassed: bool) -> Iterator[Break]:
    """What griffe does not look at: choices, results, and what a subclass must define."""
    subject = _subject(new)
    if old.kind != new.kind:
        return
    yield from (Break(subject, f"has lost {each}") for each in _offers(old) - _offers(new))
    yield from (Break(subject, f"is now {each}") for each in _demands(new) - _demands(old))
    if new.is_function and subclassed and new.parent.is_class and new.name != "__init__":
        for each in {p.name for p in new.parameters} - {p.name for p in old.parameters}:
            yield Break(f"{subject} {each}", "is new, and a plugin's override would not take it")
    if new.is_class:
        subclassed &= not re.search("dataclass|final", " ".join(_decorators(new)))
        for name, member in new.members.items():
            if name in old.members:
                yield from _further_breaks(old[name], member, subclassed)
            elif "abstract" in _demands(member):
                yield Break(_subject(member), "is new and abstract")
            elif subclassed and member.is_attribute and member.value is None:
                yield Break(_subject(member), "is new and required")


def _offers(member: Any) -> set[str]:
    """Its choices, its default, and the public classes that it gives."""
    if member.is_class:
        return set()
    text = member.signature(return_type=True) if member.is_function else str(member.annotation)
    given = member.returns if member.is_function else member.annotation
    offers = {name for name in re.findall(r"\w+", str(given)) if name in member.module.members}
    if member.is_function:
        offers.add("async" if "async" in member.labels else "sync")
    elif re.search(r"'.*'", value := str(member.value)) and not value.startswith("'"):
        text += value  # Several names, to which more may be added.
    elif member.parent.is_class and member.value not in (None, "..."):
        offers.add(f"default={value}")
    return offers | set(re.findall(r"'[^']*'", text))


def _demands(member: Any) -> set[str]:
    return set(re.findall("abstract|frozen", " ".join(_decorators(member))))


def _decorators(member: Any) -> list[str]:
    return [str(each.value) for each in getattr(member, "decorators", ())]


def _subject(member: Any) -> str:
    return str(member.path).removesuffix(".__init__").replace(".", " ")
