"""Working out a model's format by comparing what its template writes for the probes."""

import json
import re
from dataclasses import replace
from typing import Any

from engine.grammar.forms import Field, Pairs
from engine.grammar.patterns import KEY, NAME, NUMBER, SLOT, TAG, atoms
from engine.grammar.reply_format import Reasoning, ReplyFormat, ToolFormat
from engine.outputs.formats.probes import (
    FIGURE,
    FIRST,
    FUNCTION,
    PARAMETERS,
    REASONING_KEYS,
    SAID,
    SAMPLES,
    SECOND,
    THOUGHT,
    WORD,
    Probes,
    shared_end,
    shared_start,
)
from engine.outputs.parser import ReplyParser

_ONE = {FIRST: WORD}
_JSON = re.compile(rf'\{{\s*"{FIRST}"\s*:\s*"{WORD}"\s*\}}')
_VALUES = {
    "number": str(FIGURE),
    "boolean": "[tT]rue",
    "null": "null|None",
    "array": rf"\[\s*{FIGURE}\s*\]",
    "object": r"\{.*\}",
}


def derive_reasoning(probes: Probes) -> tuple[Reasoning, str] | None:
    """Its markers, and the field of a message that holds it."""
    for key in REASONING_KEYS:
        with_text = probes.turn(SAID, reasoning_key=key)
        with_call = probes.with_slots(probes.turn("", [_ONE], reasoning_key=key))
        to_text, to_call = _between(with_text, THOUGHT, SAID), _between(with_call, THOUGHT, NAME)
        if not (after := to_text or to_call).strip() or THOUGHT in with_text.partition(SAID)[2]:
            continue
        start = (with_text if to_text else with_call).partition(THOUGHT)[0]
        plain = probes.turn(SAID).partition(SAID)[0]
        close = to_text.removesuffix(shared_end(to_text, plain))
        if not close.strip():  # The template writes the markers even with nothing between them.
            close = shared_start(to_text, to_call)
        if not close.strip():
            close = "".join(atoms(after.lstrip())[:1])
        start = start if start.strip() else probes.opened.strip() or probes.prompt_end
        if start and probes.before_stop(close) == close and not SLOT.search(start + close):
            return Reasoning(start, close), key
    return None


def derive_content(probes: Probes, reasoning: Reasoning | None) -> tuple[str, ...]:
    """The openings of content, alone and before a call."""
    turns = (probes.turn(SAID), probes.turn(SAID, [_ONE]))
    leads = [_past(reasoning, turn.partition(SAID)[0]) for turn in turns if SAID in turn]
    leads = [lead for lead in leads if FUNCTION not in lead]
    # If the prompt opens the turn in a way of its own, these are not for the model to write.
    opened = _past(reasoning, probes.opened).strip()
    marked = (TAG.search(lead) or lead.strip().isalpha() for lead in leads)
    if leads and all(marked) and leads[0].strip().startswith(opened):
        return tuple(dict.fromkeys(leads))
    return ()


def derive_endings(probes: Probes) -> tuple[str, ...]:
    """What follows content, and each start of it after which a model might stop."""
    with_call = probes.turn(SAID, [_ONE]).partition(WORD)[2]
    tails = [text.partition(SAID)[2] for text in (probes.turn(SAID), with_call)]
    tails.append(shared_end(tails[0], with_call or probes.turn("", [_ONE])))
    endings = []
    for tail in map(probes.before_stop, tails):
        endings += [tail[: tag.end()] for tag in TAG.finditer(tail)] + [tail.rstrip()]
    return tuple(dict.fromkeys(each for each in endings if len(each.strip()) > 1))


def derive_calls(probes: Probes, reply: ReplyFormat) -> ToolFormat | None:
    """None, unless the template writes calls and the description reads them back."""
    one = probes.turn("", [_ONE])
    if not _between(one, FUNCTION, WORD):
        return None
    pairs = None
    if found := _JSON.search(one):
        body = found[0]
    elif derived := _derive_pairs(probes, one):
        pairs, body = derived
    else:
        return None

    lead, _, tail = one.partition(body)
    opening = _pattern(probes, _past(reply.reasoning, lead))
    between = _pattern(probes, _between(probes.turn("", [_ONE, _ONE]), body, body))
    said = probes.turn(SAID, [_ONE])
    closing = tail.removesuffix(shared_end(tail, probes.turn(SAID).partition(SAID)[2]).lstrip())
    if to_text := _between(said, body, SAID):
        closing = shared_start(closing, to_text)
    after_text = [_pattern(probes, _between(said, SAID, body))]
    if NAME not in after_text[0] or not _in_one_turn(probes, after_text[0]):
        breaks = [*reply.endings[:1], *([reply.reasoning.close] if reply.reasoning else [])]
        after_text = [opening, *(each + opening for each in breaks if reply.content)]
    format = ToolFormat(
        "template",
        openings=(opening,),
        after_text=tuple(filter(_is_marked, after_text)),
        between=(between,) if NAME in between and _in_one_turn(probes, between) else (),
        closing=_pattern(probes, probes.before_stop(closing)),
        pairs=pairs,
        short_ids=not probes.turn("", [_ONE], ["call_" + "a" * 24]),
    )
    if NAME not in opening or NAME in format.closing:
        return None
    parser = ReplyParser(replace(reply, calls=format), "over", {FUNCTION: PARAMETERS})
    _, _, calls = parser.feed(_past(reply.reasoning, lead) + body + tail, last=True)
    read_back = parser.made_calls and [json.loads(call.arguments) for call in calls] == [_ONE]
    return format if read_back else None


def _derive_pairs(probes: Probes, one: str) -> tuple[Pairs, str] | None:
    """How arguments are written, and the text of the one that `one` has."""
    # Where a call with no arguments parts from one with some, they begin. Likewise they end.
    none = probes.turn("", [{}])
    head = shared_start(one, none)
    tail = shared_end(one[len(head) :], none[len(head) :])

    def body(arguments: dict[str, Any]) -> str:
        text = probes.turn("", [arguments])
        return text[len(head) : len(text) - len(tail)] if text.startswith(head) else ""

    def field(key: str, value: object, spelt: str) -> tuple[str, str, str] | None:
        parts = re.fullmatch(rf"(.*?{key}.*?)({spelt})(.*)", body({key: value}), re.DOTALL)
        return parts and (parts[1].replace(key, KEY), parts[3].replace(key, KEY), parts[2])

    string = field(FIRST, WORD, WORD)
    others = {kind: field(f"qz{kind}", SAMPLES[kind], _VALUES[kind]) for kind in SAMPLES}
    number, first, second = others["number"], body(_ONE), body({SECOND: WORD})
    if not (string and number and string[1].strip() and tail.strip() and FUNCTION in head):
        return None
    separator = body(_ONE | {SECOND: WORD}).removeprefix(first).removesuffix(second)
    if WORD in separator:
        return None

    # An awkward string may be wrapped in more markup, or be escaped and so be a literal.
    awkward = f'{WORD}<"\n{WORD}'
    wrapped = field(FIRST, awkward, re.escape(awkward))
    escaped = not number[1] and json.dumps(awkward)[1:-1] in body({FIRST: awkward})
    quoted = not number[1] and string[1] == "'"  # The model may choose the other quote.
    forms = [(number, "string")] if escaped else [(string, "string"), (wrapped, "string")]
    forms += [(number, "string")] if quoted else []
    forms += [(others[kind] or number, kind) for kind in SAMPLES] + [(number, "integer")]
    types: dict[tuple[str, str], dict[str, None]] = {}
    for form, kind in forms:
        if form:
            types.setdefault(form[:2], {})[kind] = None
    pairs = Pairs(tuple(Field(*sides, tuple(own)) for sides, own in types.items()), separator)
    if (nested := others["object"]) is None:
        tagged = f"</{KEY}>" in number[1]
        return (replace(pairs, nested="tags") if tagged else pairs), first
    words = [each[2] for each in others.values() if each]
    if "True" in words or nested[2].replace(" ", "") != f'{{"{SECOND}":["{WORD}",true]}}':
        quote = _between(nested[2], "[", WORD)
        pairs = replace(pairs, nested="literals", quote=quote if TAG.fullmatch(quote) else "")
    return pairs, first


def _between(text: str, first: str, second: str) -> str:
    inside, found, _ = text.partition(first)[2].partition(second)
    return inside if found else ""


def _past(reasoning: Reasoning | None, lead: str) -> str:
    """The start of a turn, less the markers of reasoning that it does not have."""
    for each in (reasoning.close.strip(), reasoning.open.strip()) if reasoning else ():
        if each in lead:
            return lead.partition(each)[2]
    return lead


def _pattern(probes: Probes, text: str) -> str:
    return "".join(NUMBER if atom.isdigit() else atom for atom in atoms(probes.with_slots(text)))


def _in_one_turn(probes: Probes, pattern: str) -> bool:
    return probes.before_stop(pattern) == pattern


def _is_marked(opening: str) -> bool:
    """Whether it can be told from text. A bare name, object or array cannot."""
    start = SLOT.split(opening.lstrip())[0]
    return TAG.match(start) is not None or (len(start) > 2 and start[0] not in "{[")
