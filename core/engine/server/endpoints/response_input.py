"""A request to /v1/responses as the chat request that means the same."""

from engine.server.errors import ApiError
from engine.server.protocol.chat import (
    AllowedTools,
    CalledFunction,
    ChatRequest,
    ContentPart,
    Function,
    ImageUrl,
    Message,
    Tool,
    ToolCall,
    ToolChoice,
    ToolMode,
)
from engine.server.protocol.generation import ResponseFormat, TurnRequest
from engine.server.protocol.responses import (
    FunctionCallItem,
    FunctionChoice,
    FunctionOutputItem,
    FunctionTool,
    MessageItem,
    Part,
    ReasoningItem,
    ResponsesRequest,
)


def as_chat(request: ResponsesRequest) -> ChatRequest:
    format = request.text.format
    return ChatRequest.model_construct(
        **{name: getattr(request, name) for name in TurnRequest.model_fields},
        messages=_messages(request),
        tools=_tools(request.tools),
        tool_choice=_tool_choice(request.tool_choice),
        max_completion_tokens=request.max_output_tokens,
        logprobs="message.output_text.logprobs" in request.include or request.top_logprobs > 0,
        reasoning_effort=request.reasoning.effort,
        chat_template_kwargs=request.chat_template_kwargs,
        response_format=format
        and ResponseFormat.model_construct(type=format.type, json_schema=format),
    )


def _text(content: str | list[Part]) -> str:
    if isinstance(content, str):
        return content
    if any(part.type == "input_image" for part in content):
        raise ApiError("Only a user's message may hold images.", "input")
    return "\n".join(part.text or "" for part in content)


def _part(part: Part) -> ContentPart:
    if part.type != "input_image":
        return ContentPart(type="text", text=part.text)
    image = ImageUrl(url=part.image_url or "", detail=part.detail)
    return ContentPart(type="image_url", image_url=image)


def _messages(request: ResponsesRequest) -> list[Message]:
    messages = []
    if request.instructions:
        messages.append(Message(role="system", content=request.instructions))
    if isinstance(request.input, str):
        return [*messages, Message(role="user", content=request.input)]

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

    for item in request.input:
        match item:
            case ReasoningItem():
                turn, text = assistant_turn(takes_text=True), _text(item.content or item.summary)
                turn.reasoning = "\n".join(filter(None, (turn.reasoning, text)))
            case MessageItem(role="assistant"):
                assistant_turn(takes_text=True).content = _text(item.content)
            case MessageItem(role="user", content=list(parts)):
                messages.append(Message(role="user", content=list(map(_part, parts))))
            case MessageItem():
                messages.append(Message(role=item.role, content=_text(item.content)))
            case FunctionCallItem():
                function = CalledFunction(name=item.name, arguments=item.arguments)
                call = ToolCall(id=item.call_id, function=function)
                assistant_turn(takes_text=False).tool_calls.append(call)
            case FunctionOutputItem():
                text = _text(item.output)
                messages.append(
                    Message(role="tool", tool_call_id=item.call_id, name=item.name, content=text)
                )
    return messages


def _tools(functions: list[FunctionTool]) -> list[Tool]:
    return [Tool.model_construct(type="function", function=function) for function in functions]


def _tool_choice(choice: FunctionChoice | ToolMode) -> ToolChoice | ToolMode:
    if isinstance(choice, str):
        return choice
    if choice.type == "function":
        function = Function.model_construct(name=choice.name or "")
        return ToolChoice.model_construct(type="function", function=function)
    allowed = AllowedTools.model_construct(
        mode=choice.mode or "auto", tools=_tools(choice.tools or [])
    )
    return ToolChoice.model_construct(type="allowed_tools", allowed_tools=allowed)
