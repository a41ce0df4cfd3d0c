"""The format of a model's replies: what its template shows, else what is declared or written."""

import logging
from collections.abc import Collection
from dataclasses import dataclass, replace
from typing import Any

from engine.grammar.patterns import atoms
from engine.grammar.reply_format import THINK, Reasoning, ReplyFormat, ToolFormat
from engine.inputs.chat_template import ChatTemplate
from engine.inputs.tokenizer import ModelTokenizer, eos_ids
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.outputs.formats import written
from engine.outputs.formats.derive import (
    derive_calls,
    derive_content,
    derive_endings,
    derive_reasoning,
)
from engine.outputs.formats.probes import FIRST, WORD, Probes

logger = logging.getLogger("engine")

_FORCED = ("hermes", "llama3_json", "mistral")  # Other names give way to the template.


@dataclass(frozen=True)
class Vocabulary:
    """What a checkpoint says about its replies, besides its template."""

    added: Collection[str] = ()
    stops: Collection[str] = ()
    response_template: Any = None

    @classmethod
    def of(cls, checkpoint: Checkpoint, tokenizer: ModelTokenizer) -> "Vocabulary":
        added = tokenizer.added_tokens
        stop_ids = eos_ids(checkpoint.read_json("generation_config.json"), checkpoint, tokenizer)
        stops = [added[id] for id in sorted(stop_ids) if id in added]
        declared = checkpoint.read_json("tokenizer_config.json").get("response_template")
        return cls(set(added.values()), stops, declared)


def choose_format(
    template: ChatTemplate | None,
    vocabulary: Vocabulary,
    tool_call_parser: str = "auto",
    reasoning_parser: str = "auto",
) -> ReplyFormat:
    if template is None:
        return ReplyFormat(written.GENERIC)
    probes = Probes(template, vocabulary.stops)
    format = ReplyFormat(written.GENERIC, endings=derive_endings(probes))
    if derived := derive_reasoning(probes):
        format = replace(format, reasoning=derived[0], reasoning_key=derived[1])
    else:
        format = replace(format, reasoning=_other_reasoning(template, vocabulary, reasoning_parser))
    format = replace(format, content=derive_content(probes, format.reasoning))
    shown = derive_calls(probes, format) if template.supports_tools else None
    if "<|channel|>final<|message|>" in template.source:
        format = written.harmony(parallel=bool(shown and shown.between))
        endings = (ending for ending in format.endings if ending not in vocabulary.stops)
        shown, format = format.calls, replace(format, endings=tuple(endings))
    if reasoning_parser == "none" and format.reasoning:
        format = replace(format, reasoning=None, content=())

    if tool_call_parser == "generic":
        calls = written.GENERIC
    elif not template.supports_tools:
        named = written.BY_NAME[tool_call_parser] if tool_call_parser in _FORCED else None
        calls = replace(named or written.GENERIC, history="generic")
    elif shown:
        calls = _checked(written.with_habits(shown), tool_call_parser)
    else:
        calls = _unshown(template, vocabulary, tool_call_parser)
        if WORD not in probes.turn("", [{FIRST: WORD}]):
            calls = replace(calls, history="content", named_ids=False)
    return replace(format, calls=calls, efforts=tuple(filter(probes.takes_effort, format.efforts)))


def _other_reasoning(
    template: ChatTemplate, vocabulary: Vocabulary, parser: str
) -> Reasoning | None:
    if declared := written.declared_reasoning(vocabulary.response_template):
        return declared
    if marked := [each for each in written.REASONINGS if each.close in template.every_source]:
        return marked[0]
    if parser == "auto":
        return None
    return next((each for each in written.REASONINGS if each.close in vocabulary.added), THINK)


def _checked(shown: ToolFormat, parser: str) -> ToolFormat:
    """The template's format, unless a flag insists on one that begins otherwise."""
    if shown.openings[0].strip() == written.LLAMA3.openings[0].strip():
        shown = written.LLAMA3  # Its models write more kinds of call than their template does.
    for name in ("hermes", "mistral"):
        marker = atoms(written.BY_NAME[name].openings[0])[0]
        if not shown.pairs and shown.openings[0].lstrip().startswith(marker):
            shown = replace(shown, name=name)
    return written.BY_NAME[parser] if parser in _FORCED and parser != shown.name else shown


def _unshown(template: ChatTemplate, vocabulary: Vocabulary, parser: str) -> ToolFormat:
    """For a template that lists tools, but does not show how they are called."""
    if parser in written.BY_NAME:
        return written.BY_NAME[parser]
    if declared := written.declared_calls(vocabulary.response_template):
        return declared
    for place in (template.source, vocabulary.added):
        if names := [name for sign, name in written.SIGNS.items() if sign in place]:
            return written.BY_NAME[names[0]]
    logger.warning(
        "The chat template lists tools, but does not show how the model calls them, so calls are "
        "taken to be in the hermes format. If they are not, give another template with "
        "--chat-template, or use --tool-call-parser generic."
    )
    return replace(written.HERMES, name="assumed")
