"""From a chat request to a prompt, and the parameters to continue it with."""

from contextlib import suppress
from dataclasses import dataclass
from itertools import count

from engine.api import ModelTokenizer, Prompt, RequestError, SamplingParams
from engine.grammar.reply import Calls, reply_grammar
from engine.grammar.reply_format import ReplyFormat
from engine.inputs.chat_prompts import ChatPrompts
from engine.inputs.plain_schema import plain_schema
from engine.server.dialects.openai.chat_body import (
    ChatRequest,
    Conversation,
    Function,
    Message,
    ToolCall,
)
from engine.server.errors import ApiError
from engine.server.protocol.base import Json, read_json
from engine.server.reasoning import Thinking
from engine.server.sampling import answer_form, sampling_params
from engine.server.service import Service


def render(service: Service, chat: Conversation) -> Json:
    """The prompt: its text, with every special token that it needs, and its images."""
    return prompt_for(service.loaded.chat_prompts(), service.format, chat, _effort(service, chat))


def prompt_for(prompts: ChatPrompts, format: ReplyFormat, chat: Conversation, effort: Json) -> Json:
    try:
        return _prompt(prompts, format, chat, effort, plain=False)
    except RequestError:
        if not chat.tools:
            raise
    return _prompt(prompts, format, chat, effort, plain=True)


def _prompt(
    prompts: ChatPrompts, format: ReplyFormat, chat: Conversation, effort: Json, *, plain: bool
) -> Json:
    """With `plain`, schemas and arguments have the shapes that every template expects."""
    tools = [
        {"type": "function", "function": _described(tool.function, plain)}
        for tool in (chat.tools if chat.tool_choice != "none" else ())
    ]
    messages = [_for_template(message, format, plain) for message in chat.messages]
    if format.calls.named_ids:
        _name_ids(messages)
    return prompts.prompt(
        messages,
        tools,
        effort | chat.chat_template_kwargs,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        generic_tools=format.calls.history == "generic",
        write_calls=format.calls.write if format.calls.history == "content" else None,
    )


def _described(function: Function, plain: bool) -> Json:
    parameters = function.parameters or {"type": "object", "properties": {}}
    return {
        "name": function.name,
        "description": function.description or "",
        "parameters": plain_schema(parameters) if plain else parameters,
    }


def _for_template(message: Message, format: ReplyFormat, plain: bool) -> Json:
    role = "system" if message.role == "developer" else message.role
    turn: Json = {"role": role, "content": message.plain_content}
    if message.name:
        turn["name"] = message.name
    if reasoning := message.reasoning_content or message.reasoning:
        turn["reasoning_content"] = turn[format.reasoning_key] = reasoning
    if message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        needs_names = plain or format.calls.pairs is not None
        turn["tool_calls"] = [_call_for_template(call, needs_names) for call in message.tool_calls]
    return turn


def _call_for_template(call: ToolCall, needs_names: bool) -> Json:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ApiError):  # A call that the token limit cut off must not end the chat.
            arguments = read_json(arguments.encode().strip() or b"{}")
    if needs_names and not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _name_ids(messages: list[Json]) -> None:
    renamed: dict[str, str] = {}
    numbers = count()
    for message in messages:
        for call in message.get("tool_calls", ()):
            named = f"functions.{call['function']['name']}:{next(numbers)}"
            renamed[call["id"]], call["id"] = named, named
        if message.get("tool_call_id") in renamed:
            message["tool_call_id"] = renamed[message["tool_call_id"]]


def _effort(service: Service, chat: Conversation) -> Json:
    """The template's settings for it, if it has any."""
    effort, template = chat.reasoning_effort, service.loaded.chat_template
    if effort is None or template is None or (effort == "none" and not service.reasons):
        return {}
    on = effort != "none"
    settings = {"reasoning_effort": service.format.nearest_effort(effort), "enable_thinking": on}
    if "enable_thinking" not in template.variables:
        settings["thinking"] = on
    return {name: value for name, value in settings.items() if name in template.variables}


def _calls(service: Service, request: ChatRequest) -> Calls | None:
    """The calls that the model may make, if any."""
    functions = {tool.function.name: tool.function for tool in request.tools}
    if len(functions) < len(request.tools):
        raise ApiError("Two tools have the same name. Rename one.", "tools")
    choice, parallel, names = request.tool_choice, request.parallel_tool_calls, list(functions)
    if isinstance(choice, str):
        mode = choice
    elif choice.type == "function" and choice.function:
        mode, parallel, names = "required", False, [choice.function.name]
    elif allowed := choice.allowed_tools:
        mode, names = allowed.mode, list({tool.function.name: 0 for tool in allowed.tools})
    if missing := [name for name in names if name not in functions]:
        raise ApiError(
            f"`tool_choice` names {missing[0]!r}, which is not in `tools`.", "tool_choice"
        )
    if mode == "required" and not names:
        raise ApiError("`tool_choice` requires a call, but there are no tools.", "tool_choice")
    if mode == "none" or not names:
        return None
    chosen = [functions[name] for name in names]
    return Calls(chosen, required=mode == "required", parallel=parallel)


@dataclass(frozen=True)
class Turn:
    """A chat request, ready for the engine."""

    prompt: Prompt
    params: SamplingParams
    thinking: Thinking
    calls: Calls | None
    has_form: bool
    marked: bool
    """Whether the reply may have markup. If not, all of it is content."""


def special_tokens_in(tokenizer: ModelTokenizer, patterns: list[str]) -> dict[str, int]:
    markup = "\0".join(patterns)
    texts = ((tokenizer.added_tokens[id], id) for id in sorted(tokenizer.special_ids))
    return {text: id for text, id in texts if text in markup} if markup else {}


def prepare_turn(service: Service, request: ChatRequest) -> Turn:
    format = service.format
    calls, form = _calls(service, request), answer_form(request)
    prompt = render(service, request) | {"cache_salt": request.cache_salt}
    continued = request.continue_final_message
    thinking = format.thinking_after(str(prompt["prompt"]), continued=continued)
    patterns = format.patterns(thinking, calls=calls is not None)
    # The parser must see its markers, even those that are special tokens.
    hidden = special_tokens_in(service.tokenizer, patterns)
    held_to = form
    if calls or (form and patterns):
        held_to = reply_grammar(format, hidden, thinking, calls, form)
    limit = request.max_completion_tokens
    params = sampling_params(
        request,
        max_tokens=request.max_tokens if limit is None else limit,
        logprobs=request.top_logprobs if request.logprobs else None,
        structured_outputs=held_to,
        skip_special_tokens=request.skip_special_tokens and not hidden,
    )
    return Turn(prompt, params, thinking, calls, form is not None, bool(patterns))
