"""Writing a form's grammar so that it compiles, enforcing as much of each schema as can be."""

import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any

from engine.grammar.any_order import lark_any_order
from engine.grammar.forms import Arguments, ComposedForm, LenientJson, Part
from engine.grammar.lark import lark_expression, lark_grammar, lark_json, refusal
from engine.grammar.pairs import lark_pairs
from engine.grammar.simplify import Keeps, simplified
from engine.grammar.trial import errors_of
from engine.inputs.errors import RequestError
from engine.inputs.params import StructuredOutputsParams

Write = Callable[[], str]  # Gives a Lark expression, or refuses.


def compiling_grammar(form: StructuredOutputsParams) -> str:
    """A Lark grammar of the form that llguidance has compiled in time."""
    form = _composed(form)
    if not isinstance(form, ComposedForm):
        return _first_to_compile([lark_grammar(form)])

    # A strict tool is refused for what llguidance cannot enforce, which simplifying would hide.
    strict = [part for part in form.parts.values() if isinstance(part, Arguments) and part.strict]
    checks = [partial(lark_json, tool.schema) for tool in strict]
    best = {name: _ways(part, _keep_all)[0] for name, part in form.parts.items()}
    *outcomes, whole = _tried(
        [*map(_alone, checks), lambda: _whole(form, {name: way() for name, way in best.items()})]
    )
    for tool, outcome in zip(strict, outcomes, strict=True):
        if isinstance(outcome, RequestError):
            raise RequestError(
                f"The tool {tool.tool!r} is strict. {outcome} Or leave out `strict`.", "tools"
            )
    return whole if isinstance(whole, str) else _loosened(form)


def looser_forms(form: StructuredOutputsParams) -> Iterator[ComposedForm]:
    """Forms that allow all that this one does, and more where it is not strict."""
    if isinstance(form := _composed(form), ComposedForm):
        for loosen in (_without_patterns, _freed):
            parts = {name: loosen(part) for name, part in form.parts.items()}
            if parts != form.parts:
                yield (form := replace(form, parts=parts))


def _composed(form: StructuredOutputsParams) -> StructuredOutputsParams:
    lenient = isinstance(form, LenientJson)
    return ComposedForm(grammar="start: form", parts={"form": form}) if lenient else form


def _without_patterns(part: Part) -> Part:
    if not _is_lenient(part):
        return part
    try:
        schema = simplified(_schema(part), {"pattern", "format"}.isdisjoint, repair=True)
    except RequestError:
        return part
    return replace(part, schema=schema) if isinstance(part, Arguments) else LenientJson(json=schema)


def _freed(part: Part) -> Part:
    if not _may_be_free(part):
        return part
    if isinstance(part, Arguments) and part.pairs:
        return replace(part, schema={"type": "object"})
    return StructuredOutputsParams(json_object=True)


def _loosened(form: ComposedForm) -> str:
    keeps = _enforceable([part for part in form.parts.values() if _is_lenient(part)])
    ways = [(name, way) for name, part in form.parts.items() for way in _ways(part, keeps)]
    # A trial that runs out of time fails all after it, so those that can do without go last.
    ways.sort(key=lambda each: _may_be_free(form.parts[each[0]]))
    chosen: dict[str, str] = {}
    refusals: dict[str, RequestError] = {}
    for (name, _), outcome in zip(ways, _tried([_alone(way) for _, way in ways]), strict=True):
        if isinstance(outcome, RequestError):
            refusals[name] = outcome
        else:
            chosen.setdefault(name, outcome.removeprefix("start: "))
    free = {
        name: _ways(_freed(part), _keep_all)[0]()
        for name, part in form.parts.items()
        if _may_be_free(part)
    }
    if unmet := form.parts.keys() - chosen.keys() - free.keys():
        raise refusals[min(unmet)]
    # Schemas that each compile may be too many together.
    return _first_to_compile([_whole(form, free | chosen), _whole(form, chosen | free)])


def _ways(part: Part, keeps: Keeps) -> list[Write]:
    """The best comes first."""
    if isinstance(part, Arguments):
        any_order = partial(_any_order, part)
        if part.strict:
            in_order = [] if part.pairs else [partial(lark_json, part.schema)]
            return [partial(any_order, _keep_all), *in_order]
        return [partial(any_order, keeps), partial(any_order, lambda limit: False)]
    ways: list[Write] = [partial(lark_expression, part)]
    if isinstance(part, LenientJson):
        schema = _schema(part)
        ways.append(lambda: lark_json(simplified(schema, keeps, repair=False), lenient=True))
    return ways


def _any_order(tool: Arguments, keeps: Keeps) -> str:
    schema = simplified(tool.schema, keeps, repair=not tool.strict)
    if tool.pairs:
        return lark_pairs(tool.tool, schema, *tool.pairs, exact=tool.strict)
    return lark_any_order(schema, exact=tool.strict)


def _enforceable(parts: list[Part]) -> Keeps:
    """Tries each limit of these schemas on its own: a pattern, a bound, a list of values."""
    limits: dict[str, Mapping[str, Any]] = {}

    def note(limit: dict[str, Any]) -> bool:
        limits[json.dumps(limit)] = limit
        return True

    for part in parts:
        with suppress(RequestError):  # It is too large, and will be found so again.
            simplified(_schema(part), note, repair=True)
    outcomes = _tried([_alone(partial(lark_json, each, lenient=True)) for each in limits.values()])
    good = {key for key, outcome in zip(limits, outcomes, strict=True) if isinstance(outcome, str)}
    return lambda limit: json.dumps(limit) in good


def _keep_all(limit: dict[str, Any]) -> bool:
    return True


def _may_be_free(part: Part) -> bool:
    return isinstance(part, Arguments) and not part.strict


def _is_lenient(part: Part) -> bool:
    return _may_be_free(part) or isinstance(part, LenientJson)


def _schema(part: Part) -> Mapping[str, Any]:
    schema = part.schema if isinstance(part, Arguments) else part.json
    assert isinstance(schema, Mapping)
    return schema


def _whole(form: ComposedForm, rules: Mapping[str, str]) -> str:
    return "\n".join([str(form.grammar), *(f"{name}: {body}" for name, body in rules.items())])


def _alone(write: Write) -> Write:
    return lambda: f"start: {write()}"


def _written(write: Write) -> str | RequestError:
    try:
        return write()
    except RequestError as error:
        return error


def _tried(grammars: list[Write]) -> list[str | RequestError]:
    """Each grammar, or why it cannot be used."""
    written = list(map(_written, grammars))
    errors = iter(errors_of([each for each in written if isinstance(each, str)]))
    return [
        refusal(error) if isinstance(each, str) and (error := next(errors)) else each
        for each in written
    ]


def _first_to_compile(grammars: list[str]) -> str:
    for grammar in dict.fromkeys(grammars):
        [error] = errors_of([grammar])
        if not error:
            return grammar
    raise refusal(error)
