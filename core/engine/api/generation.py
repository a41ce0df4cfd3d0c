"""The one request for generated text, which every HTTP dialect translates to."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from engine.api.conversation_prompt import render
from engine.api.loaded_model import LoadedModel
from engine.grammar.reply import Calls, reply_grammar, special_tokens_in
from engine.grammar.reply_format import ReplyFormat
from engine.inputs.conversation import Conversation
from engine.inputs.errors import RequestError
from engine.inputs.params import RequestOutputKind, SamplingParams
from engine.outputs.message_reader import MessageReader
from engine.outputs.parser import ReplyParser


@dataclass(frozen=True)
class Gap:
    """Asks for the text between a prefix and a suffix."""

    prefix: str
    suffix: str
    files: Sequence[tuple[str, str]] = ()
    """The names and texts of other files, for context."""


@dataclass(frozen=True)
class GenerationRequest:
    prompt: Conversation | Gap | list[str | list[int]]
    """A chat to answer, a gap to fill, or texts and token ids to continue."""
    params: SamplingParams
    """In a chat, `structured_outputs` is the form of the answer, not of reasoning or calls."""
    stream: bool = False
    """If not, each choice has one event, which holds all of it."""
    cache_salt: str | None = None
    add_special_tokens: bool = True
    """Not for a chat, whose template writes them."""


@dataclass(frozen=True)
class Submission:
    """A request as the engine takes it."""

    prompts: list[dict[str, Any]]
    params: SamplingParams
    new_reader: Callable[[], MessageReader] | None = None
    """For each choice of a chat."""


def prepare(model: LoadedModel, format: ReplyFormat, request: GenerationRequest) -> Submission:
    kind = RequestOutputKind.DELTA if request.stream else RequestOutputKind.FINAL_ONLY
    given, params = request.prompt, replace(request.params, output_kind=kind)
    if isinstance(given, Conversation):
        return _next_turn(model, format, given, params, request.cache_salt)
    if isinstance(given, Gap):
        infill = model.infill()
        given = [infill.prompt(given.prefix, given.suffix, given.files)]
        if not params.ignore_eos:
            stops = [*(params.stop_token_ids or ()), *infill.stop_token_ids]
            params = replace(params, stop_token_ids=stops)
    return Submission(as_prompts(given, request.add_special_tokens, request.cache_salt), params)


def as_prompts(
    inputs: Sequence[str | list[int]], add_special_tokens: bool, cache_salt: str | None
) -> list[dict[str, Any]]:
    shared = {"add_special_tokens": add_special_tokens, "cache_salt": cache_salt}
    return [{"prompt" if isinstance(x, str) else "prompt_token_ids": x, **shared} for x in inputs]


def _next_turn(
    model: LoadedModel,
    format: ReplyFormat,
    chat: Conversation,
    params: SamplingParams,
    cache_salt: str | None,
) -> Submission:
    calls, form = _calls(chat), params.structured_outputs
    prompt = render(model, format, chat)
    prompt["cache_salt"] = cache_salt
    tokenizer = model.tokenizer
    assert tokenizer  # Or there would be no prompt.
    thinking = format.thinking_after(prompt["prompt"], continued=chat.continue_final_message)
    patterns = format.patterns(thinking, calls=calls is not None)
    if not patterns:  # All of the reply is content.
        return Submission([prompt], params, partial(MessageReader, tokenizer, format, None))

    # The parser must see its markers, even those that are special tokens.
    hidden = special_tokens_in(tokenizer, patterns)
    grammar = reply_grammar(format, hidden, thinking, calls, form) if calls or form else None
    skip = params.skip_special_tokens and not hidden
    schemas = {tool.name: tool.parameters for tool in calls.functions} if calls else {}

    def new_reader() -> MessageReader:
        parser = ReplyParser(format, thinking, schemas, only_at_start=form is not None)
        return MessageReader(tokenizer, format, parser)

    params = replace(params, structured_outputs=grammar, skip_special_tokens=skip)
    return Submission([prompt], params, new_reader)


def _calls(chat: Conversation) -> Calls | None:
    """The calls that the model may make, if any."""
    tools = {tool.name: tool for tool in chat.tools}
    names, required = chat.callable_tools, chat.tool_choice.mode == "required"
    if len(tools) < len(chat.tools):
        raise RequestError("Two tools have the same name. Rename one.", "tools")
    if missing := [name for name in names if name not in tools]:
        message = f"`tool_choice` names {missing[0]!r}, which is not in `tools`."
        raise RequestError(message, "tool_choice")
    if required and not names:
        raise RequestError("`tool_choice` requires a call, but there are no tools.", "tool_choice")
    chosen = [tools[name] for name in names]
    return Calls(chosen, required=required, parallel=chat.tool_choice.parallel) if chosen else None
