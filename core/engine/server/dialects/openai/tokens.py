"""/tokenize and /detokenize."""

from engine.api.generation import render
from engine.server.errors import ApiError
from engine.server.job import Job, Reply
from engine.server.logprobs import token_text
from engine.server.protocol.base import Json
from engine.server.protocol.limits import MAX_TOKENIZE
from engine.server.protocol.tokens import DetokenizeRequest, TokenizeChat, TokenizeText
from engine.server.service import Service


async def tokenize(job: Job, request: TokenizeText | TokenizeChat) -> Reply:
    """Turn text, or a chat, into token ids."""
    service = job.service
    if isinstance(request, TokenizeChat):
        job.renames["prompt"] = "messages"
        prompt = await job.run(render, service, request)
    else:
        prompt = {"prompt": request.prompt, "add_special_tokens": request.add_special_tokens}
    if (size := len(prompt["prompt"])) > MAX_TOKENIZE:
        message = f"The text has {size:,} characters and the limit is {MAX_TOKENIZE:,}. Split it."
        raise ApiError(message, "prompt")
    if "multi_modal_data" in prompt:
        with service.room_for(1):
            tokens = await service.llm._tokenize(prompt)
    else:  # It may be longer than the context, which the engine would refuse.
        special = prompt["add_special_tokens"]
        tokens = await job.run(service.tokenizer.encode, prompt["prompt"], special)
    reply: Json = {"count": len(tokens), "max_model_len": service.llm.max_model_len}
    if request.return_token_strs:
        reply["token_strs"] = await job.run(_spell, service, tokens)
    return reply | {"tokens": tokens}


async def detokenize(job: Job, request: DetokenizeRequest) -> Reply:
    """Turn token ids into text."""
    return {"prompt": await job.run(_decode, job.service, request.tokens)}


def _spell(service: Service, tokens: list[int]) -> list[str]:
    return [token_text(token, service.tokenizer.token_bytes(token)) for token in tokens]


def _decode(service: Service, tokens: list[int]) -> str:
    if (highest := max(tokens, default=0)) >= service.loaded.vocab_size:
        raise ApiError(
            f"Token id {highest} is outside the vocabulary of {service.loaded.vocab_size:,}.",
            "tokens",
        )
    return service.tokenizer.decode(tokens)
