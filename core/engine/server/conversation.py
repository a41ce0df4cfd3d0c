"""From a chat request to a prompt, and the parameters to continue it with."""

from contextlib import suppress
from dataclasses import dataclass, replace

from engine.frontend import Prompt, SamplingParams
from engine.server.errors import ApiError
from engine.server.grammar import Calls, reply_grammar
from engine.server.protocol.base import Json, read_json
from engine.server.protocol.chat import ChatRequest, Conversation, Function, Message, ToolCall
from engine.server.reasoning import END_THINK, THINK, Thinking, thinking_after
from engine.server.sampling import answer_form, sampling_params
from engine.server.service import Service
from engine.server.tools.formats import CONTROL_WORDS


def render(service: Service, chat: Conversation) -> Json:
    """The prompt: its text, with every special token that it needs, and its images."""
    tools = [
        {"type": "function", "function": _described(tool.function)}
        for tool in (chat.tools if chat.tool_choice != "none" else ())
    ]
    return service.loaded.chat_prompts().prompt(
        [_for_template(message) for message in chat.messages],
        tools,
        _effort(service, chat) | chat.chat_template_kwargs,
        add_generation_prompt=chat.add_generation_prompt,
        continue_final_message=chat.continue_final_message,
        generic_tools=not service.tool_format.native,
    )


def _described(function: Function) -> Json:
    return {
        "name": function.name,
        "description": function.description or "",
        "parameters": function.parameters or {"type": "object", "properties": {}},
    }


def _for_template(message: Message) -> Json:
    role = "system" if message.role == "developer" else message.role
    turn: Json = {"role": role, "content": message.plain_content}
    if message.name:
        turn["name"] = message.name
    if reasoning := message.reasoning_content or message.reasoning:
        turn["reasoning_content"] = reasoning
    if message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        turn["tool_calls"] = [_call_for_template(call) for call in message.tool_calls]
    return turn


def _call_for_template(call: ToolCall) -> Json:
    arguments = call.function.arguments
    if isinstance(arguments, str):
        with suppress(ApiError):  # A call that the token limit cut off must not end the chat.
            arguments = read_json(arguments.encode().strip() or b"{}")
    function = {"name": call.function.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


def _effort(service: Service, chat: Conversation) -> Json:
    effort = chat.reasoning_effort
    if effort is None or (effort == "none" and not service.reasons):
        return {}
    if "reasoning_effort" in service.template:
        return {"reasoning_effort": effort}
    if "enable_thinking" in service.template:
        return {"enable_thinking": effort != "none"}
    raise ApiError(
        "The model's chat template has no setting for reasoning effort. Leave it out.",
        "reasoning_effort",
        code="unsupported_parameter",
    )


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
    return Calls(service.tool_format, chosen, required=mode == "required", parallel=parallel)


@dataclass(frozen=True)
class Turn:
    """A chat request, ready for the engine."""

    prompt: Prompt
    params: SamplingParams
    thinking: Thinking
    calls: Calls | None
    has_form: bool


def prepare_turn(service: Service, request: ChatRequest) -> Turn:
    tokenizer = service.tokenizer
    calls, form = _calls(service, request), answer_form(request)
    prompt = render(service, request) | {"cache_salt": request.cache_salt}
    thinking = thinking_after(str(prompt["prompt"])) if service.reasons else "over"
    if calls and form:  # A bare call could not be told from an answer in JSON.
        calls = replace(calls, format=replace(calls.format, marker_optional=False))
    held_to = form
    if calls or (form and thinking != "over"):
        held_to = reply_grammar(tokenizer.token_id, thinking, calls, form)
    # The parsers must see their markers, even those that are special tokens.
    words = (CONTROL_WORDS if calls else ()) + ((THINK, END_THINK) if thinking != "over" else ())
    hidden = any(tokenizer.token_id(word) in tokenizer.special_ids for word in words)
    limit = request.max_completion_tokens
    params = sampling_params(
        request,
        max_tokens=request.max_tokens if limit is None else limit,
        logprobs=request.top_logprobs if request.logprobs else None,
        structured_outputs=held_to,
        skip_special_tokens=request.skip_special_tokens and not hidden,
    )
    return Turn(prompt, params, thinking, calls, form is not None)
