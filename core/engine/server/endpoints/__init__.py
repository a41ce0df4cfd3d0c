"""The POST endpoints, free of HTTP, so that the server and `engine run-batch` share them."""

from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from engine.server.dialects.anthropic.body import CountTokensRequest, MessagesRequest
from engine.server.dialects.anthropic.reply import count_tokens, create_message
from engine.server.dialects.llama.infill import infill
from engine.server.dialects.ollama.body import (
    OllamaChatRequest,
    OllamaEmbeddingsRequest,
    OllamaEmbedRequest,
    OllamaGenerateRequest,
    OllamaShowRequest,
)
from engine.server.dialects.ollama.embed import ollama_embed, ollama_embeddings
from engine.server.dialects.ollama.models import ollama_show
from engine.server.dialects.ollama.reply import ollama_chat, ollama_generate
from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.dialects.openai.completion_body import CompletionRequest
from engine.server.dialects.openai.completions import complete
from engine.server.dialects.openai.tokens import detokenize, tokenize
from engine.server.dialects.responses.body import ResponsesRequest
from engine.server.dialects.responses.reply import respond
from engine.server.dialects.vllm.body import (
    ClassifyRequest,
    EmbeddingRequest,
    RerankRequest,
    ScoreRequest,
)
from engine.server.dialects.vllm.pooling import classify, embed, rerank, score
from engine.server.endpoints.chat import chat_completion
from engine.server.job import Job, Reply
from engine.server.protocol.base import Body, Json
from engine.server.protocol.infill import InfillRequest
from engine.server.protocol.prompts import CachedRequest
from engine.server.protocol.tokens import DetokenizeRequest, TokenizeChat, TokenizeText


@dataclass(frozen=True)
class Endpoint:
    """/openapi.json shows the handler's docstring, and the example."""

    handler: Callable[[Job, Any], Awaitable[Reply]]
    body: type[Body]
    example: Json
    chat_body: type[Body] | None = None  # In place of `body`, if the request has `messages`.
    in_batch: bool = True

    def parse(self, data: object, tenant: str = "") -> Body:
        """Requests of different tenants share nothing that is cached."""
        is_chat = isinstance(data, dict) and data.get("messages") is not None
        body = self.chat_body if self.chat_body and is_chat else self.body
        request = body.parse(data)
        if isinstance(request, CachedRequest):
            request.cache_salt = tenant + (request.cache_salt or "")
        return request

    async def serve(self, job: Job, request: Body) -> Reply:
        job.choose_model(request.model)
        return await self.handler(job, request)

    async def answer(self, job: Job, data: object) -> Reply:
        return await self.serve(job, await job.run(self.parse, data))


_RERANK = Endpoint(rerank, RerankRequest, {"query": "Hello", "documents": ["Hi", "Bye"]})
_SCORE = Endpoint(score, ScoreRequest, {"queries": "Hello", "documents": ["Hi", "Bye"]})
_HELLO = {"messages": [{"role": "user", "content": "Hello"}]}
ENDPOINTS = {
    "/v1/completions": Endpoint(complete, CompletionRequest, {"prompt": "Once upon a time"}),
    "/v1/chat/completions": Endpoint(chat_completion, ChatRequest, _HELLO),
    "/v1/responses": Endpoint(respond, ResponsesRequest, {"input": "Hello"}),
    "/v1/embeddings": Endpoint(embed, EmbeddingRequest, {"input": "Hello"}),
    "/classify": Endpoint(classify, ClassifyRequest, {"input": "Hello"}),
    "/v1/rerank": _RERANK,
    "/v2/rerank": _RERANK,  # vLLM answers at all three.
    "/rerank": _RERANK,
    "/v1/score": _SCORE,
    "/score": _SCORE,
    "/infill": Endpoint(
        infill,
        InfillRequest,
        {"input_prefix": "def add(a, b):\n", "input_suffix": "\n", "n_predict": 16},
        in_batch=False,
    ),
    "/tokenize": Endpoint(
        tokenize, TokenizeText, {"prompt": "Hello"}, chat_body=TokenizeChat, in_batch=False
    ),
    "/detokenize": Endpoint(detokenize, DetokenizeRequest, {"tokens": [1, 2, 3]}, in_batch=False),
    # Anthropic's and Ollama's. A batch file is in OpenAI's terms.
    **{
        path: Endpoint(handler, body, example, in_batch=False)
        for path, handler, body, example in (
            ("/v1/messages", create_message, MessagesRequest, _HELLO | {"max_tokens": 16}),
            ("/v1/messages/count_tokens", count_tokens, CountTokensRequest, _HELLO),
            ("/api/chat", ollama_chat, OllamaChatRequest, _HELLO | {"stream": False}),
            (
                "/api/generate",
                ollama_generate,
                OllamaGenerateRequest,
                {"prompt": "Hello", "stream": False},
            ),
            ("/api/embed", ollama_embed, OllamaEmbedRequest, {"input": "Hello"}),
            ("/api/embeddings", ollama_embeddings, OllamaEmbeddingsRequest, {"prompt": "Hello"}),
            ("/api/show", ollama_show, OllamaShowRequest, {}),
        )
    },
}
