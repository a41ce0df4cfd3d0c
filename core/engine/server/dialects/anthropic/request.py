"""From the body of /v1/messages to a chat's."""

import re
from collections.abc import Iterator
from itertools import groupby

from engine.server.dialects.anthropic.body import (
    AnthropicMessage,
    AnthropicTool,
    Block,
    BlockSource,
    CountTokensRequest,
    MessagesRequest,
)
from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.errors import ApiError
from engine.server.protocol.base import Json
from engine.server.protocol.tokens import TokenizeChat

# Claude Code opens its system prompt with this line. It is for Anthropic's servers, and differs
# from one conversation to the next, so that no two would share a cached prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")
_TOOL_MODES = {"auto": "auto", "any": "required", "none": "none"}


def as_chat(request: MessagesRequest) -> ChatRequest:
    fields = _conversation(request) | {"stop": request.stop_sequences}
    fields |= request.model_dump(include={"max_tokens", "stream", "temperature", "top_p", "top_k"})
    if request.tool_choice:
        fields["parallel_tool_calls"] = not request.tool_choice.disable_parallel_tool_use
    if form := request.output_config.format or request.output_format:
        schema = {"schema": form.schema_, "strict": True}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    chat = ChatRequest.parse(fields)
    chat.cache_salt = request.cache_salt
    return chat


def as_text_to_count(request: CountTokensRequest) -> TokenizeChat:
    return TokenizeChat.parse(_conversation(request))


def _conversation(request: CountTokensRequest) -> Json:
    texts = (_BILLING_LINE.sub("", block.text) for block in _blocks(request.system))
    system = "\n\n".join(filter(None, texts))
    messages: list[Json] = [{"role": "system", "content": system}] if system else []
    for role, run in groupby(request.messages, lambda message: message.role):
        if role == "assistant":  # Those in a row are one turn, as they are to Anthropic.
            messages.append(_assistants([block for each in run for block in _blocks(each.content)]))
        else:
            messages += [turn for message in run for turn in _turns(message)]
    # A last message of the assistant's is the start of its reply.
    prefilled = request.messages[-1].role == "assistant" and "tool_calls" not in messages[-1]
    if prefilled and not messages[-1]["content"]:
        prefilled, messages = False, messages[:-1]
    fields: Json = {
        "messages": messages,
        "tools": [_function(tool) for tool in _offered(request)],
        "continue_final_message": prefilled,
        "add_generation_prompt": not prefilled,
        "reasoning_effort": request.output_config.effort,
        "chat_template_kwargs": request.chat_template_kwargs,
    }
    if request.thinking and request.thinking.type == "disabled":
        fields["reasoning_effort"] = "none"
    elif request.thinking:
        fields["reasoning_effort"] = request.output_config.effort or "medium"
    if choice := request.tool_choice:
        named = {"type": "function", "function": {"name": choice.name}}
        fields["tool_choice"] = _TOOL_MODES.get(choice.type, named)
    return fields


def _blocks(content: str | list[Block]) -> list[Block]:
    return [Block(type="text", text=content)] if isinstance(content, str) else content


def _turns(message: AnthropicMessage) -> Iterator[Json]:
    blocks = _blocks(message.content)
    results = [block for block in blocks if block.type == "tool_result"]
    parts: list[Json] = []
    for result in results:  # Templates take images from the user alone, so these follow as such.
        given = list(_parts(result.content))
        text = "\n".join(part["text"] for part in given if "text" in part)
        text = f"Error: {text}" if result.is_error else text
        yield {"role": "tool", "tool_call_id": result.tool_use_id, "content": text}
        parts += [part for part in given if "image_url" in part]
    parts += _parts(blocks)
    if parts or (message.role == "user" and not results):
        yield {"role": message.role, "content": parts}


def _assistants(blocks: list[Block]) -> Json:
    turn: Json = {
        "role": "assistant",
        "content": "".join(block.text for block in blocks),
        "reasoning_content": "".join(block.thinking for block in blocks),
    }
    calls = [
        {"id": block.id, "function": {"name": block.name, "arguments": block.input}}
        for block in blocks
        if block.type == "tool_use"
    ]
    return turn | {"tool_calls": calls} if calls else turn


def _parts(content: str | list[Block]) -> Iterator[Json]:
    """The text and images of some blocks, as a chat's content parts."""
    for block in _blocks(content):
        source = block.source
        if block.type == "text":
            yield {"type": "text", "text": block.text}
        elif block.type == "tool_reference":
            yield {"type": "text", "text": f"The tool {block.tool_name} can now be called."}
        elif block.type == "image" and isinstance(source, BlockSource):
            url = source.url if source.type == "url" else f"data:;base64,{source.data}"
            yield {"type": "image_url", "image_url": url}
        elif block.type in ("document", "search_result"):
            heading = [block.title, block.context, source if isinstance(source, str) else None]
            yield from ({"type": "text", "text": line} for line in heading if line)
            inner = source.data or source.content if isinstance(source, BlockSource) else None
            yield from _parts(inner or block.content)


def _offered(request: CountTokensRequest) -> list[AnthropicTool]:
    """The tools that the model sees. A deferred one waits until the conversation names it, unless
    only a hosted search could have found it."""
    own = [tool for tool in request.tools if not tool.hosted]
    tools = {tool.name: tool for tool in own}
    if len(tools) < len(own):
        raise ApiError("Two tools have the same name. Rename one.", "tools")
    searched = any(tool.kind.startswith("tool_search") for tool in request.tools)
    shown = {tool.name for tool in own if searched or not tool.defer_loading}
    for block in (block for message in request.messages for block in _blocks(message.content)):
        if block.type == "tool_result":
            shown |= {inner.tool_name for inner in _blocks(block.content)}
        elif block.tool:
            defined = block.tool.definition
            if defined and not defined.hosted:
                tools[defined.name] = defined
            change = shown.add if block.type == "tool_addition" else shown.discard
            change(defined.name if defined else block.tool.name)
    if request.tool_choice:
        name = request.tool_choice.name
        if name and name not in tools and any(tool.name == name for tool in request.tools):
            reason = f"`tool_choice` names {name!r}, which only Anthropic's servers can run."
            raise ApiError(f"{reason} Choose a tool that the client runs.", "tool_choice")
        shown.add(name)
    return [tool for name, tool in tools.items() if name in shown]


def _function(tool: AnthropicTool) -> Json:
    function = tool.model_dump(include={"name", "description", "strict"})
    return {"type": "function", "function": function | {"parameters": tool.input_schema}}
