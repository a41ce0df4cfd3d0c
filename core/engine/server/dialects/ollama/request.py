"""From the bodies of /api/chat and /api/generate to a chat's, or a completion's."""

from collections.abc import Iterator

from engine.server.dialects.ollama.body import (
    OllamaChatRequest,
    OllamaGenerateRequest,
    OllamaMessage,
    OllamaTurn,
)
from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.dialects.openai.completion_body import CompletionRequest
from engine.server.protocol.base import Json

_SAME_NAME = {"temperature", "top_p", "min_p", "stop", "presence_penalty", "frequency_penalty"}


def as_chat(request: OllamaChatRequest | OllamaGenerateRequest) -> ChatRequest:
    if isinstance(request, OllamaChatRequest):
        messages, tools = request.messages, [tool.model_dump() for tool in request.tools]
    else:
        messages = [OllamaMessage(role="system", content=request.system)] if request.system else []
        messages.append(OllamaMessage(role="user", content=request.prompt, images=request.images))
        tools = []
    last, think = messages[-1], request.think
    # A last message of the assistant's is the start of its reply.
    prefilled = last.role == "assistant" and bool(last.content) and not last.tool_calls
    fields = {
        "messages": list(_turns(messages)),
        "tools": tools,
        "continue_final_message": prefilled,
        "add_generation_prompt": not prefilled,
        "reasoning_effort": {True: "medium", False: "none"}[think]
        if isinstance(think, bool)
        else think,
        "logprobs": request.logprobs,
        "top_logprobs": request.top_logprobs,
    }
    chat = ChatRequest.parse(_sampling(request) | fields)
    chat.cache_salt = request.cache_salt
    return chat


def as_completion(request: OllamaGenerateRequest) -> CompletionRequest:
    fields = {
        "prompt": request.prompt,
        "suffix": request.suffix or None,
        "logprobs": request.top_logprobs if request.logprobs else None,
    }
    completion = CompletionRequest.parse(_sampling(request) | fields)
    completion.cache_salt = request.cache_salt
    return completion


def _sampling(request: OllamaTurn) -> Json:
    options = request.options
    fields = options.model_dump(include=_SAME_NAME) | {
        "stream": True,  # A whole reply, too, says when its first token came.
        "max_tokens": options.num_predict if options.num_predict > 0 else -1,
        "top_k": options.top_k and max(options.top_k, 0),
        "seed": options.seed,
        "repetition_penalty": 1 if options.repeat_penalty == 0 else options.repeat_penalty,
    }
    if isinstance(request.format, dict):
        schema = {"schema": request.format}
        fields["response_format"] = {"type": "json_schema", "json_schema": schema}
    elif request.format:
        fields["response_format"] = {"type": "json_object"}
    return fields


def _turns(messages: list[OllamaMessage]) -> Iterator[Json]:
    """Calls and results need no ids here. Those that are made up depend on the place alone, so
    that the next turn's prompt begins as this one's does."""
    unanswered: dict[str, str] = {}  # The names of the last calls, by id.
    images: list[str] = []  # Of results. Templates take images from the user alone.
    for number, message in enumerate(messages):
        turn: Json = {"role": message.role, "content": message.content}
        if message.role == "tool":
            named = (id for id, name in unanswered.items() if message.tool_name in (name, None))
            answered = message.tool_call_id or next(named, f"r{number:08}")
            name = unanswered.pop(answered, message.tool_name)
            turn |= {"tool_call_id": answered, "name": name}
            images += message.images
        elif message.images:
            turn["content"] = _parts(message.images, message.content)
        elif message.role == "assistant":
            calls = [
                {"id": call.id or f"c{number:05}{index:03}", "function": call.function.model_dump()}
                for index, call in enumerate(message.tool_calls)
            ]
            turn |= {"reasoning_content": message.thinking, "tool_calls": calls}
            unanswered = {each["id"]: each["function"]["name"] for each in turn["tool_calls"]}
        yield turn
        if images and all(after.role != "tool" for after in messages[number + 1 : number + 2]):
            yield {"role": "user", "content": _parts(images, "")}
            images = []


def _parts(images: list[str], text: str) -> list[Json]:
    parts: list[Json] = [{"type": "image_url", "image_url": f"data:;base64,{x}"} for x in images]
    return [*parts, {"type": "text", "text": text}] if text else parts
