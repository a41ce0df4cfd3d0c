"""OpenAI's API: chats, completions, embeddings and models."""

from functools import partial

from engine.server.dialects.openai.chat_body import ChatRequest
from engine.server.dialects.openai.completion_body import CompletionRequest
from engine.server.dialects.openai.completions import answer_chat, complete
from engine.server.dialects.openai.embeddings import EmbeddingRequest, embed
from engine.server.dialects.openai.models import describe_model, list_models
from engine.server.dialects.openai.tokens import (
    DetokenizeRequest,
    TokenizeChat,
    TokenizeText,
    detokenize,
    tokenize,
)
from engine.server.endpoint import EVERY_TASK, Dialect, Endpoint

_CHAT = {"messages": [{"role": "user", "content": "Hello"}]}
_TEXT = {"prompt": "Once upon a time"}
_any_model = partial(Endpoint, "POST", tasks=EVERY_TASK)

DIALECT = Dialect(
    [
        Endpoint("POST", "/v1/completions", complete, CompletionRequest, _TEXT, in_batch=True),
        Endpoint("POST", "/v1/chat/completions", answer_chat, ChatRequest, _CHAT, in_batch=True),
        Endpoint(
            "POST",
            "/v1/embeddings",
            embed,
            EmbeddingRequest,
            {"input": "Hello"},
            in_batch=True,
            tasks=("embed",),
        ),
        Endpoint("GET", "/v1/models", list_models),
        Endpoint("GET", "/v1/models/{model:path}", describe_model),
        _any_model("/tokenize", tokenize, TokenizeText, _TEXT, chat_body=TokenizeChat),
        _any_model("/detokenize", detokenize, DetokenizeRequest, {"tokens": [1, 2, 3]}),
    ]
)
