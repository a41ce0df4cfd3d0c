"""A conversation's prompt, with its tools, calls and reasoning as the template takes them."""

from collections.abc import Sequence
from itertools import count
from typing import Any

from engine.api.loaded_model import LoadedModel
from engine.grammar.reply_format import ReplyFormat
from engine.inputs.chat_prompts import ChatPrompts
from engine.inputs.conversation import ChatMessage, Conversation, ImagePart, ToolCall, ToolSpec
from engine.inputs.errors import RequestError
from engine.inputs.plain_schema import plain_schema

Json = dict[str, Any]


def render(model: LoadedModel, format: ReplyFormat, chat: Conversation) -> Json:
    """The prompt: its text, with every special token that it needs, and its images."""
    return prompt_for(model.chat_prompts(), format, chat, _effort(model, format, chat))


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
        {"type": "function", "function": _described(tool, plain)}
        for tool in (chat.tools if chat.tool_choice.mode != "none" else ())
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


def _described(tool: ToolSpec, plain: bool) -> Json:
    parameters = tool.parameters or {"type": "object", "properties": {}}
    return {
        "name": tool.name,
        "description": tool.description or "",
        "parameters": plain_schema(parameters) if plain else parameters,
    }


def _for_template(message: ChatMessage, format: ReplyFormat, plain: bool) -> Json:
    role = "system" if message.role == "developer" else message.role
    turn: Json = {"role": role, "content": _content(message.content)}
    if message.name:
        turn["name"] = message.name
    if message.reasoning:
        turn["reasoning_content"] = turn[format.reasoning_key] = message.reasoning
    if message.tool_call_id is not None:
        turn["tool_call_id"] = message.tool_call_id
    if message.tool_calls:
        needs_names = plain or format.calls.pairs is not None
        turn["tool_calls"] = [_call_for_template(call, needs_names) for call in message.tool_calls]
    return turn


def _content(content: str | Sequence[str | ImagePart]) -> str | list[Json]:
    if isinstance(content, str):
        return content
    return [
        {"type": "text", "text": part}
        if isinstance(part, str)
        else {"type": "image_url", "image_url": {"url": part.url, "detail": part.detail}}
        for part in content
    ]


def _call_for_template(call: ToolCall, needs_names: bool) -> Json:
    arguments = call.arguments
    if needs_names and not isinstance(arguments, dict):
        arguments = {"arguments": arguments}
    function = {"name": call.name, "arguments": arguments}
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


def _effort(model: LoadedModel, format: ReplyFormat, chat: Conversation) -> Json:
    """The template's settings for it, if it has any."""
    effort, template = chat.reasoning_effort, model.chat_template
    if effort is None or template is None or (effort == "none" and format.reasoning is None):
        return {}
    on = effort != "none"
    settings = {"reasoning_effort": format.nearest_effort(effort), "enable_thinking": on}
    if "enable_thinking" not in template.variables:
        settings["thinking"] = on
    return {name: value for name, value in settings.items() if name in template.variables}
