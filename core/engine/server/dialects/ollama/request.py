"""From the bodies of /api/chat and /api/generate to a generation request."""

from collections.abc import Iterator

from engine.api import SamplingParams
from engine.api.generation import Gap, GenerationRequest
from engine.inputs.conversation import ChatMessage, Conversation, ImagePart, ToolCall, ToolSpec
from engine.server.dialects.ollama.body import (
    OllamaChatRequest,
    OllamaGenerateRequest,
    OllamaMessage,
    OllamaTurn,
)
from engine.server.protocol.sampling import json_form
from engine.server.protocol.tools import read_arguments

_SAME_NAME = {
    "temperature",
    "top_p",
    "min_p",
    "seed",
    "stop",
    "presence_penalty",
    "frequency_penalty",
}


def from_chat(request: OllamaChatRequest) -> GenerationRequest:
    tools = [tool.function.spec() for tool in request.tools]
    return _generation(request, _conversation(request, request.messages, tools))


def from_generate(request: OllamaGenerateRequest) -> GenerationRequest:
    if request.suffix:
        return _generation(request, Gap(request.prompt, request.suffix))
    if request.raw:
        return _generation(request, [request.prompt])
    messages = [OllamaMessage(role="system", content=request.system)] if request.system else []
    messages.append(OllamaMessage(role="user", content=request.prompt, images=request.images))
    return _generation(request, _conversation(request, messages, []))


def _generation(
    request: OllamaTurn, prompt: Conversation | Gap | list[str | list[int]]
) -> GenerationRequest:
    options, format = request.options, request.format
    params = SamplingParams(
        **options.model_dump(include=_SAME_NAME, exclude_none=True),
        max_tokens=options.num_predict if options.num_predict > 0 else None,
        top_k=options.top_k and max(options.top_k, 0),
        repetition_penalty=1 if options.repeat_penalty == 0 else options.repeat_penalty,
        logprobs=request.top_logprobs if request.logprobs else None,
        structured_outputs=None
        if format == ""
        else json_form(None if format == "json" else format),
    )
    # A whole reply, too, says when its first token came.
    return GenerationRequest(prompt, params, stream=True, cache_salt=request.cache_salt)


def _conversation(
    request: OllamaTurn, messages: list[OllamaMessage], tools: list[ToolSpec]
) -> Conversation:
    last, think = messages[-1], request.think
    effort = {True: "medium", False: "none"}[think] if isinstance(think, bool) else think
    # A last message of the assistant's is the start of its reply.
    prefilled = last.role == "assistant" and bool(last.content) and not last.tool_calls
    turns = list(_turns(messages))
    return Conversation(turns, tools, reasoning_effort=effort, continue_final_message=prefilled)


def _turns(messages: list[OllamaMessage]) -> Iterator[ChatMessage]:
    """Calls and results need no ids here. Those that are made up depend on the place alone, so
    that the next turn's prompt begins as this one's does."""
    unanswered: dict[str, str] = {}  # The names of the last calls, by id.
    images: list[str] = []  # Of results. Templates take images from the user alone.
    for number, message in enumerate(messages):
        turn = ChatMessage(message.role, message.content)
        if message.role == "tool":
            named = (id for id, name in unanswered.items() if message.tool_name in (name, None))
            turn.tool_call_id = message.tool_call_id or next(named, f"r{number:08}")
            turn.name = unanswered.pop(turn.tool_call_id, message.tool_name)
            images += message.images
        elif message.images:
            turn.content = _parts(message.images, message.content)
        elif message.role == "assistant":
            turn.reasoning = message.thinking
            for index, call in enumerate(message.tool_calls):
                id, arguments = call.id or f"c{number:05}{index:03}", call.function.arguments
                turn.tool_calls.append(ToolCall(id, call.function.name, read_arguments(arguments)))
            unanswered = {call.id: call.name for call in turn.tool_calls}
        yield turn
        if images and all(after.role != "tool" for after in messages[number + 1 : number + 2]):
            yield ChatMessage("user", _parts(images, ""))
            images = []


def _parts(images: list[str], text: str) -> list[str | ImagePart]:
    return [*(ImagePart(f"data:;base64,{image}") for image in images), *filter(None, [text])]
