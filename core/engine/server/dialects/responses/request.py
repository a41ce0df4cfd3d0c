"""From the body of /v1/responses, and its history, to a generation request."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from engine.api.generation import GenerationRequest
from engine.inputs.conversation import ChatMessage, Conversation, ImagePart, ToolCall
from engine.server.dialects.responses.body import (
    CustomCallItem,
    FunctionCallItem,
    InputItem,
    MessageItem,
    Part,
    ReasoningItem,
    ResponsesRequest,
    ResultItem,
)
from engine.server.dialects.responses.history import unpack_reasoning
from engine.server.dialects.responses.tools import Toolset, flat_name
from engine.server.errors import ApiError
from engine.server.protocol.tools import read_arguments


def as_generation(
    request: ResponsesRequest, items: list[InputItem], tools: Toolset
) -> GenerationRequest:
    chat = Conversation(
        _messages(request.instructions, items),
        tools.functions,
        tools.choice(request.tool_choice, request.parallel_tool_calls),
        request.reasoning.effort or request.reasoning_effort,
        chat_template_kwargs=request.chat_template_kwargs,
    )
    format = request.text.format
    scored = "message.output_text.logprobs" in request.include or request.top_logprobs > 0
    return request.generation(
        chat,
        format.form() if format and format.type != "text" else None,
        max_tokens=request.max_output_tokens,
        logprobs=request.top_logprobs if scored else None,
    )


def _text(content: str | list[Part]) -> str:
    if isinstance(content, str):
        return content
    if any(part.type == "input_image" for part in content):
        raise ApiError("Only a user's message or a tool's output may hold images.", "input")
    return "\n".join(part.text or "" for part in content)


def _part(part: Part) -> str | ImagePart:
    if part.type == "input_image":
        return ImagePart(part.image_url or "", part.detail)
    return part.text or ""


def _messages(instructions: str | None, items: list[InputItem]) -> list[ChatMessage]:
    messages = [ChatMessage(role="system", content=instructions)] if instructions else []
    for are_results, run in groupby(items, lambda item: isinstance(item, ResultItem)):
        if are_results:
            messages += _results([item for item in run if isinstance(item, ResultItem)])
        else:
            messages += _turns(run)
    return messages


def _turns(items: Iterable[InputItem]) -> list[ChatMessage]:
    messages: list[ChatMessage] = []

    def assistant_turn(*, takes_text: bool) -> ChatMessage:
        """Reasoning, text and calls are items of their own here, but one message in a chat."""
        last = messages[-1] if messages else None
        if (
            not last
            or last.role != "assistant"
            or (takes_text and (last.content or last.tool_calls))
        ):
            messages.append(ChatMessage(role="assistant"))
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem() if text := _reasoning(item):
                turn = assistant_turn(takes_text=True)
                turn.reasoning = "\n".join(filter(None, (turn.reasoning, text)))
            case MessageItem(role="assistant"):
                assistant_turn(takes_text=True).content = _text(item.content)
            case MessageItem(role="user", content=list(parts)):
                messages.append(ChatMessage(role="user", content=list(map(_part, parts))))
            case MessageItem():
                messages.append(ChatMessage(role=item.role, content=_text(item.content)))
            case FunctionCallItem() | CustomCallItem():
                assistant_turn(takes_text=False).tool_calls.append(_call(item))
    return messages


def _reasoning(item: ReasoningItem) -> str:
    text = _text(item.content)
    if not text and item.encrypted_content:
        text = unpack_reasoning(item.encrypted_content) or ""
        if not text:
            item.ignored_names.note("other service's field", "encrypted_content")
    return text or _text(item.summary)


def _call(item: FunctionCallItem | CustomCallItem) -> ToolCall:
    arguments = {"input": item.input} if isinstance(item, CustomCallItem) else item.arguments
    return ToolCall(item.call_id, flat_name(item.namespace, item.name), read_arguments(arguments))


def _results(items: list[ResultItem]) -> Iterator[ChatMessage]:
    """Templates take images only from a user, so those follow the last result, as a user's."""
    shown: list[str | ImagePart] = []
    for item in items:
        parts = item.output if isinstance(item.output, list) else []
        texts = [item.output] if isinstance(item.output, str) else []
        for part in parts:
            if part.type == "input_image":
                label = f"[Image {len(shown) // 2 + 1} of the tool results]"
                shown += [label, _part(part)]
                texts.append(label)
            else:
                texts.append(part.text or "")
        name = item.name and flat_name(item.namespace, item.name)
        yield ChatMessage(
            role="tool", tool_call_id=item.call_id, name=name, content="\n".join(texts)
        )
    if shown:
        yield ChatMessage(role="user", content=shown)
