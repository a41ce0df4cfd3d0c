"""/tokenize and /detokenize. They are vLLM's, and take OpenAI's chats."""

from typing import Annotated

from engine.server.dialects.openai.chat_body import ChatFields
from engine.server.dialects.openai.completions import as_conversation
from engine.server.endpoint import Reply
from engine.server.errors import ApiError
from engine.server.job import Job
from engine.server.protocol.base import Body, Items, at_most
from engine.server.protocol.json_text import Json
from engine.server.protocol.limits import MAX_TOKENIZE
from engine.server.protocol.logprobs import token_text
from engine.server.protocol.prompts import TokenId
from engine.server.service import Service


class TokenizeText(Body):
    prompt: str
    add_special_tokens: bool = True
    return_token_strs: bool = False


class TokenizeChat(ChatFields):
    return_token_strs: bool = False


class DetokenizeRequest(Body):
    tokens: Annotated[Items[TokenId], at_most(MAX_TOKENIZE)]


async def tokenize(job: Job, request: TokenizeText | TokenizeChat) -> Reply:
    """Turn text, or a chat, into token ids."""
    if isinstance(request, TokenizeChat):
        job.renames["prompt"] = "messages"
        tokens = await job.tokenize(await job.run(as_conversation, request))
    else:
        tokens = await job.tokenize(request.prompt, request.add_special_tokens)
    reply: Json = {"count": len(tokens), "max_model_len": job.service.llm.max_model_len}
    if request.return_token_strs:
        reply["token_strs"] = await job.run(_spell, job.service, tokens)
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
