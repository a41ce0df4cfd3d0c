"""Anthropic's Messages API."""

from engine.server.dialects.anthropic.body import CountTokensRequest, MessagesRequest
from engine.server.dialects.anthropic.models import describe_model, list_models
from engine.server.dialects.anthropic.reply import count_tokens, create_message, error_body
from engine.server.endpoint import Dialect, Endpoint

_CHAT = {"messages": [{"role": "user", "content": "Hello"}]}

DIALECT = Dialect(
    [
        Endpoint(
            "POST", "/v1/messages", create_message, MessagesRequest, _CHAT | {"max_tokens": 16}
        ),
        Endpoint("POST", "/v1/messages/count_tokens", count_tokens, CountTokensRequest, _CHAT),
        Endpoint("GET", "/v1/models", list_models, needs_header="anthropic-version"),
        Endpoint(
            "GET", "/v1/models/{model:path}", describe_model, needs_header="anthropic-version"
        ),
    ],
    error_body,
    key_header="x-api-key",
    id_header="request-id",
    prefix="/v1/messages/",
)
