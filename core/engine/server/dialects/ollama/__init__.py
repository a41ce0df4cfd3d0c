"""Ollama's API, under /api."""

from functools import partial

from engine.server.dialects.ollama import body, embed, models, reply
from engine.server.endpoint import EVERY_TASK, Dialect, Endpoint
from engine.server.protocol.json_text import Json

_WHOLE: Json = {"stream": False}
_CHAT: Json = {"messages": [{"role": "user", "content": "Hello"}], **_WHOLE}
_TEXT: Json = {"prompt": "Hello"}
_post = partial(Endpoint, "POST", loads=False)  # A request may be one to unload.
_embed = partial(_post, tasks=("embed",))

DIALECT = Dialect(
    [
        _post("/api/chat", reply.chat, body.OllamaChatRequest, _CHAT),
        _post("/api/generate", reply.generate, body.OllamaGenerateRequest, _TEXT | _WHOLE),
        _embed("/api/embed", embed.embed_all, body.OllamaEmbedRequest, {"input": "Hello"}),
        _embed("/api/embeddings", embed.embed_one, body.OllamaEmbeddingsRequest, _TEXT),
        _post("/api/show", models.show, body.OllamaShowRequest, tasks=EVERY_TASK),
        Endpoint("GET", "/api/tags", models.tags),
        Endpoint("GET", "/api/ps", models.running),
        Endpoint("GET", "/api/version", models.version),
    ],
    reply.error_body,
    stream_type="application/x-ndjson",
    prefix="/api/",
    advice=dict.fromkeys(
        ("/api/pull", "/api/push", "/api/create", "/api/copy", "/api/delete"),
        "No request changes the models here. /api/tags lists them, and `engine pull` gets more.",
    ),
)
