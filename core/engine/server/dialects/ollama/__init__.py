"""Ollama's API, under /api."""

from engine.server.dialects.ollama import body, embed, models, reply
from engine.server.endpoint import Dialect, Endpoint

_CHAT = {"messages": [{"role": "user", "content": "Hello"}], "stream": False}
_TEXT = {"prompt": "Hello"}

DIALECT = Dialect(
    [
        Endpoint("POST", "/api/chat", reply.chat, body.OllamaChatRequest, _CHAT),
        Endpoint(
            "POST",
            "/api/generate",
            reply.generate,
            body.OllamaGenerateRequest,
            _TEXT | {"stream": False},
        ),
        Endpoint(
            "POST", "/api/embed", embed.embed_all, body.OllamaEmbedRequest, {"input": "Hello"}
        ),
        Endpoint("POST", "/api/embeddings", embed.embed_one, body.OllamaEmbeddingsRequest, _TEXT),
        Endpoint("POST", "/api/show", models.show, body.OllamaShowRequest),
        Endpoint("GET", "/api/tags", models.tags),
        Endpoint("GET", "/api/ps", models.running),
        Endpoint("GET", "/api/version", models.version),
    ],
    reply.error_body,
    stream_type="application/x-ndjson",
    prefix="/api/",
    advice=dict.fromkeys(
        ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete"),
        "This server has the model that it was started with. /api/tags lists it.",
    ),
)
