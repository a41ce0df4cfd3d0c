"""A request to /v1/responses as the chat request that means the same."""

from collections.abc import Iterable, Iterator
from itertools import groupby

from engine.server.dialects.openai.chat_body import (
    CalledFunction,
    ChatRequest,
    ContentPart,
    ImageUrl,
    Message,
    ToolCall,
)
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
from engine.server.protocol.base import write_json
from engine.server.protocol.sampling import ResponseFormat, TurnRequest


def as_chat(request: ResponsesRequest, items: list[InputItem], tools: Toolset) -> ChatRequest:
    format = request.text.format
    return ChatRequest.model_construct(
        **{name: getattr(request, name) for name in TurnRequest.model_fields},
        messages=_messages(request.instructions, items),
        tools=tools.functions,
        tool_choice=tools.choice(request.tool_choice),
        max_completion_tokens=request.max_output_tokens,
        logprobs="message.output_text.logprobs" in request.include or request.top_logprobs > 0,
        reasoning_effort=request.reasoning.effort or request.reasoning_effort,
        chat_template_kwargs=request.chat_template_kwargs,
        response_format=format
        and ResponseFormat.model_construct(type=format.type, json_schema=format),
    )


def _text(content: str | list[Part]) -> str:
    if isinstance(content, str):
        return content
    if any(part.type == "input_image" for part in content):
        raise ApiError("Only a user's message or a tool's output may hold images.", "input")
    return "\n".join(part.text or "" for part in content)


def _part(part: Part) -> ContentPart:
    if part.type != "input_image":
        return ContentPart(type="text", text=part.text)
    image = ImageUrl(url=part.image_url or "", detail=part.detail)
    return ContentPart(type="image_url", image_url=image)


def _messages(instructions: str | None, items: list[InputItem]) -> list[Message]:
    messages = [Message(role="system", content=instructions)] if instructions else []
    for are_results, run in groupby(items, lambda item: isinstance(item, ResultItem)):
        if are_results:
            messages += _results([item for item in run if isinstance(item, ResultItem)])
        else:
            messages += _turns(run)
    return messages


def _turns(items: Iterable[InputItem]) -> list[Message]:
    messages: list[Message] = []

    def assistant_turn(*, takes_text: bool) -> Message:
        """Reasoning, text and calls are items of their own here, but one message in a chat."""
        last = messages[-1] if messages else None
        if (
            not last
            or last.role != "assistant"
            or (takes_text and (last.content or last.tool_calls))
        ):
            messages.append(Message(role="assistant"))
        return messages[-1]

    for item in items:
        match item:
            case ReasoningItem() if text := _reasoning(item):
                turn = assistant_turn(takes_text=True)
                turn.reasoning = "\n".join(filter(None, (turn.reasoning, text)))
            case MessageItem(role="assistant"):
                assistant_turn(takes_text=True).content = _text(item.content)
            case MessageItem(role="user", content=list(parts)):
                messages.append(Message(role="user", content=list(map(_part, parts))))
            case MessageItem():
                messages.append(Message(role=item.role, content=_text(item.content)))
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
    if isinstance(item, CustomCallItem):
        arguments = write_json({"input": item.input}).decode()
    else:
        arguments = item.arguments
    function = CalledFunction(name=flat_name(item.namespace, item.name), arguments=arguments)
    return ToolCall(id=item.call_id, function=function)


def _results(items: list[ResultItem]) -> Iterator[Message]:
    """Templates take images only from a user, so those follow the last result, as a user's."""
    shown: list[ContentPart] = []
    for item in items:
        parts = item.output if isinstance(item.output, list) else []
        texts = [item.output] if isinstance(item.output, str) else []
        for part in parts:
            if part.type == "input_image":
                label = f"[Image {len(shown) // 2 + 1} of the tool results]"
                shown += [ContentPart(type="text", text=label), _part(part)]
                texts.append(label)
            else:
                texts.append(part.text or "")
        name = item.name and flat_name(item.namespace, item.name)
        yield Message(role="tool", tool_call_id=item.call_id, name=name, content="\n".join(texts))
    if shown:
        yield Message.model_construct(role="user", content=shown)
