"""OpenAI's Responses API. Its handlers share a `ResponseStore`."""

from engine.server.dialects.responses import stored
from engine.server.dialects.responses.body import ResponsesRequest
from engine.server.dialects.responses.reply import respond
from engine.server.dialects.responses.store import ResponseStore
from engine.server.endpoint import Dialect, Endpoint
from engine.server.protocol.json_text import Json

_ONE = "/v1/responses/{response_id}"
_PAGING: dict[str, Json] = {
    "after": {"type": "string"},
    "limit": {"type": "integer", "minimum": 1, "maximum": 100, "default": 20},
    "order": {"enum": ["asc", "desc"], "default": "desc"},
}

DIALECT = Dialect(
    [
        Endpoint(
            "POST", "/v1/responses", respond, ResponsesRequest, {"input": "Hello"}, in_batch=True
        ),
        Endpoint("GET", _ONE, stored.retrieve),
        Endpoint("DELETE", _ONE, stored.delete),
        Endpoint("GET", f"{_ONE}/input_items", stored.input_items, query=_PAGING),
    ],
    state=lambda settings: ResponseStore(settings.response_store_bytes, settings.max_body_bytes),
)
