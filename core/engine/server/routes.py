"""Whose API a request belongs to, and how each one writes an error."""

from typing import Literal

from starlette.types import Scope

from engine.server.errors import ApiError
from engine.server.protocol.base import Json

Dialect = Literal["openai", "anthropic", "ollama"]

_ANTHROPIC_ERRORS = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    408: "timeout_error",
    413: "request_too_large",
    429: "rate_limit_error",
    500: "api_error",
    503: "overloaded_error",
}


def dialect_at(path: str) -> Dialect:
    if path.startswith("/api/"):
        return "ollama"
    return "anthropic" if f"{path}/".startswith("/v1/messages/") else "openai"


def dialect_of(scope: Scope) -> Dialect:
    """OpenAI and Anthropic both have /v1/models. Anthropic's clients send a header of their own."""
    if scope["path"].startswith("/v1/models") and b"anthropic-version" in dict(scope["headers"]):
        return "anthropic"
    return dialect_at(scope["path"])


def error_body(dialect: Dialect, error: ApiError, request_id: str) -> Json:
    if dialect == "ollama":
        return {"error": error.message}
    if dialect == "anthropic":
        kind = _ANTHROPIC_ERRORS.get(error.status, "invalid_request_error")
        fault = {"type": kind, "message": error.message}
        return {"type": "error", "error": fault, "request_id": request_id}
    return error.body()
