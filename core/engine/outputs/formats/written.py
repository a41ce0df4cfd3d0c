"""Formats that a template does not show, or shows only a part of."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from engine.grammar.forms import Field, Pairs
from engine.grammar.patterns import ID, KEY, NAME, NUMBER
from engine.grammar.reply_format import THINK, Reasoning, ReplyFormat, ToolFormat
from engine.grammar.simplify import TYPES

_HEAD = f'{{"name": "{NAME}", "arguments": '


def _marked(name: str, opening: str, between: str, closing: str) -> ToolFormat:
    return ToolFormat(name, (opening,), (opening,), (between,), closing)


def _objects(name: str, start: str, end: str) -> ToolFormat:
    return _marked(name, start + _HEAD, f"}}{end}\n{start}{_HEAD}", "}" + end)


def _array(name: str, start: str, end: str) -> ToolFormat:
    return _marked(name, f"{start}[{_HEAD}", "}, " + _HEAD, "}]" + end)


def _python(name: str, start: str, end: str) -> ToolFormat:
    format = _marked(name, f"{start}[{NAME}(", f"), {NAME}(", ")]" + end)
    pairs = Pairs((Field(f"{KEY}=", "", TYPES),), ", ", "literals")
    return replace(format, pairs=pairs, after_text=format.after_text if start else ())


HERMES = _objects("hermes", "<tool_call>\n", "\n</tool_call>")
GENERIC = replace(HERMES, name="generic", history="generic")

_LLAMA_HEADS = tuple(
    f'{{{kind}"name": "{NAME}", "parameters": ' for kind in ("", '"type": "function", ')
)
_LLAMA_TAGGED = tuple(f"<|python_tag|>{head}" for head in _LLAMA_HEADS)
LLAMA3 = ToolFormat(
    "llama3_json",
    openings=_LLAMA_HEADS + _LLAMA_TAGGED,
    after_text=_LLAMA_TAGGED,
    between=tuple(f"}}; {head}" for head in _LLAMA_HEADS),
    closing="}",
)

_MISTRAL_OPENINGS = (f"[TOOL_CALLS][{_HEAD}", f"[TOOL_CALLS] [{_HEAD}")
MISTRAL = ToolFormat(
    "mistral", _MISTRAL_OPENINGS, _MISTRAL_OPENINGS, ("}, " + _HEAD,), "}]", short_ids=True
)

_KIMI_HEAD = f"<|tool_call_begin|>functions.{NAME}:{NUMBER}<|tool_call_argument_begin|>"
_KIMI = _marked(
    "kimi_k2",
    f"<|tool_calls_section_begin|>{_KIMI_HEAD}",
    f"<|tool_call_end|>{_KIMI_HEAD}",
    "<|tool_call_end|><|tool_calls_section_end|>",
)

BY_NAME = {
    format.name: format
    for format in (
        HERMES,
        LLAMA3,
        MISTRAL,
        replace(_KIMI, named_ids=True),
        _array("granite", "<|tool_call|>", ""),
        _python("lfm2", "<|tool_call_start|>", "<|tool_call_end|>"),
        _python("pythonic", "", ""),
    )
}
# What points to each, in the vocabulary or the text of a template that shows no calls.
SIGNS = {
    "<|tool_calls_section_begin|>": "kimi_k2",
    "<|tool_call_start|>": "lfm2",
    "List of tools: ": "lfm2",
    "<|tool_call|>": "granite",
    "[TOOL_CALLS]": "mistral",
    "<tool_call>": "hermes",
    "<|python_tag|>": "llama3_json",
}
# A template that drops reasoning, or takes it as a part of the content, still has its marker.
REASONINGS = (
    THINK,
    Reasoning("[THINK]", "[/THINK]"),
    Reasoning("<|inner_prefix|>", "<|inner_suffix|>"),
)


def with_habits(shown: ToolFormat) -> ToolFormat:
    """A template's format, and what its models are known to write besides."""
    opening = shown.openings[0].lstrip()
    if opening.startswith("<tool_call>\n<function="):  # Qwen3-Coder often skips the first tag.
        return replace(shown, after_text=(*shown.after_text, opening.partition("\n")[2]))
    if not opening.startswith("[TOOL_CALLS]"):
        return shown

    # Mistral's templates write the ids that a server gave. The models mostly write none.
    def both(*patterns: str) -> tuple[str, ...]:
        bare = (p.replace(f"[CALL_ID]{ID}", "").replace(f', "id": "{ID}"', "") for p in patterns)
        return tuple(dict.fromkeys([*patterns, *bare]))

    return replace(
        shown,
        openings=both(*shown.openings),
        after_text=both(*shown.after_text),
        between=both(*shown.between),
        other_closings=both(shown.closing)[1:],
    )


def harmony(*, parallel: bool) -> ReplyFormat:
    """The recipient may come before or after the channel, and the content's type is optional. A
    template shows only one of these ways."""
    next_message, to = "<|end|><|start|>assistant", f" to=functions.{NAME}"
    kinds = (" json", " <|constrain|>json", " <|constrain|> json", "<|constrain|>json", "")
    heads = (f"{to}<|channel|>commentary", f"<|channel|>commentary{to}")
    openings = tuple(f"{head}{kind}<|message|>" for head in heads for kind in kinds)
    later = tuple(next_message + opening for opening in openings)
    channels = ("final", "final <|constrain|>json", "commentary")
    return ReplyFormat(
        ToolFormat("harmony", openings, later, later if parallel else (), ""),
        Reasoning("<|channel|>analysis<|message|>", next_message),
        content=tuple(f"<|channel|>{channel}<|message|>" for channel in channels),
        endings=("<|return|>", "<|call|>", "<|end|>"),
        reasoning_key="thinking",
        efforts=("low", "medium", "high"),
    )


def declared_reasoning(response_template: Any) -> Reasoning | None:
    """From transformers' `response_template`, if it gives the markers as plain strings."""
    for name in ("thinking", "reasoning_content", "reasoning"):
        match _field(response_template, name):
            case {"open": str(start), "close": str(end)} if start.strip() and end.strip():
                return Reasoning(start, end)
    return None


def declared_calls(response_template: Any) -> ToolFormat | None:
    match field := _field(response_template, "tool_calls"):
        case {"open": str(start), "close": str(end), "content": "python-call-list"} if (
            start.strip()
        ):
            return _python("response_template", start, end)
        case {"open": str(start), "close": str(end), "content": "json"} if start.strip():
            write = _objects if field.get("repeats") and not field.get("transform_each") else _array
            return write("response_template", start, end)
    return None


def _field(response_template: Any, name: str) -> Mapping[str, Any]:
    match response_template:
        case {"fields": dict(fields)} if isinstance(fields.get(name), dict):
            return dict(fields[name])
    return {}
