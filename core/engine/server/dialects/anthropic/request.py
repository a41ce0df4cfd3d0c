"""From the body of /v1/messages to a generation request."""

import re
from collections.abc import Iterator
from itertools import groupby

from engine.api import SamplingParams
from engine.api.generation import GenerationRequest
from engine.inputs.conversation import (
    ChatMessage,
    Conversation,
    ImagePart,
    ToolCall,
    ToolChoice,
    ToolSpec,
)
from engine.server.dialects.anthropic.body import (
    AnthropicMessage,
    AnthropicTool,
    BlockSource,
    ContentBlock,
    CountTokensRequest,
    MessagesRequest,
)
from engine.server.errors import ApiError
from engine.server.protocol.limits import MAX_MESSAGES, MAX_TOOLS
from engine.server.protocol.sampling import json_form

# Claude Code opens its system prompt with this line. It is for Anthropic's servers, and differs
# from one conversation to the next, so that no two would share a cached prefix.
_BILLING_LINE = re.compile(r"\Ax-anthropic-billing-header:.*\n*")


def as_generation(request: MessagesRequest) -> GenerationRequest:
    format = request.output_config.format or request.output_format
    params = SamplingParams(
        **request.model_dump(include={"max_tokens", "temperature", "top_p", "top_k"}),
        stop=list(filter(None, request.stop_sequences)),
        structured_outputs=json_form(format.schema_, strict=True) if format else None,
    )
    return GenerationRequest(as_conversation(request), params, request.stream, request.cache_salt)


def as_conversation(request: CountTokensRequest) -> Conversation:
    texts = (_BILLING_LINE.sub("", block.text) for block in _blocks(request.system))
    system = "\n\n".join(filter(None, texts))
    messages = [ChatMessage("system", system)] if system else []
    for role, run in groupby(request.messages, lambda message: message.role):
        if role == "assistant":  # Those in a row are one turn, as they are to Anthropic.
            messages.append(_assistants([block for each in run for block in _blocks(each.content)]))
        else:
            messages += [turn for message in run for turn in _turns(message)]
    # A last message of the assistant's is the start of its reply.
    prefilled = request.messages[-1].role == "assistant" and not messages[-1].tool_calls
    if prefilled and not messages[-1].content:
        prefilled, messages = False, messages[:-1]
    tools = [
        ToolSpec(tool.name or "", tool.description, tool.input_schema, bool(tool.strict))
        for tool in _shown_tools(request)
    ]
    # Blocks can add any number of either.
    for field, items, limit in ("messages", messages, MAX_MESSAGES), ("tools", tools, MAX_TOOLS):
        if len(items) > limit:
            raise ApiError(
                f"The chat has {len(items):,} {field} and the limit is {limit:,}.", field
            )
    effort = request.output_config.effort
    if request.thinking:
        effort = "none" if request.thinking.type == "disabled" else effort or "medium"
    return Conversation(
        messages,
        tools,
        _tool_choice(request),
        effort,
        continue_final_message=prefilled,
        chat_template_kwargs=request.chat_template_kwargs,
    )


def _tool_choice(request: CountTokensRequest) -> ToolChoice:
    if not (choice := request.tool_choice):
        return ToolChoice()
    if choice.type == "tool":
        return ToolChoice("required", [choice.name or ""], parallel=False)
    parallel = not choice.disable_parallel_tool_use
    return ToolChoice("required" if choice.type == "any" else choice.type, parallel=parallel)


def _blocks(content: str | list[ContentBlock]) -> list[ContentBlock]:
    return [ContentBlock(type="text", text=content)] if isinstance(content, str) else content


def _turns(message: AnthropicMessage) -> Iterator[ChatMessage]:
    blocks = _blocks(message.content)
    results = [block for block in blocks if block.type == "tool_result"]
    parts: list[str | ImagePart] = []
    for result in results:  # Templates take images from the user alone, so these follow as such.
        given = list(_parts(result.content))
        text = "\n".join(part for part in given if isinstance(part, str))
        text = f"Error: {text}" if result.is_error else text
        yield ChatMessage("tool", text, tool_call_id=result.tool_use_id)
        parts += [part for part in given if isinstance(part, ImagePart)]
    parts += _parts(blocks)
    if parts or (message.role == "user" and not results):
        yield ChatMessage(message.role, parts)


def _assistants(blocks: list[ContentBlock]) -> ChatMessage:
    return ChatMessage(
        "assistant",
        "".join(block.text for block in blocks),
        reasoning="".join(block.thinking for block in blocks),
        tool_calls=[ToolCall(x.id, x.name, x.input) for x in blocks if x.type == "tool_use"],
    )


def _parts(content: str | list[ContentBlock]) -> Iterator[str | ImagePart]:
    for block in _blocks(content):
        source = block.source
        if block.type == "text":
            yield block.text
        elif block.type == "tool_reference":
            yield f"The tool {block.tool_name} can now be called."
        elif block.type == "image" and isinstance(source, BlockSource):
            yield ImagePart(source.url if source.type == "url" else f"data:;base64,{source.data}")
        elif block.type in ("document", "search_result"):
            heading = [block.title, block.context, source if isinstance(source, str) else None]
            yield from filter(None, heading)
            inner = source.data or source.content if isinstance(source, BlockSource) else None
            yield from _parts(inner or block.content)


def _shown_tools(request: CountTokensRequest) -> list[AnthropicTool]:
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
