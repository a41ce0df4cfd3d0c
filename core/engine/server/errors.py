"""Errors, and OpenAI's shape for them. A dialect may declare another."""

from typing import Any

STATUS_OF_CODE = {
    "context_length_exceeded": 400,
    "invalid_json": 400,
    "invalid_value": 400,
    "missing_required_parameter": 400,
    "previous_response_not_found": 400,
    "unknown_parameter": 400,
    "unsupported_parameter": 400,
    "unsupported_value": 400,
    "invalid_api_key": 401,
    "forbidden_host": 403,
    "forbidden_origin": 403,
    "model_not_found": 404,
    "not_found": 404,
    "unknown_url": 404,
    "method_not_allowed": 405,
    "request_timeout": 408,
    "command_failed": 409,
    "request_too_large": 413,
    "queue_full": 429,
    "internal_error": 500,
    "engine_asleep": 503,
    "engine_stalled": 503,
    "engine_stopped": 503,
    "model_not_loaded": 503,
    # Of a batch file's lines.
    "duplicate_custom_id": 400,
    "invalid_method": 400,
    "invalid_url": 400,
}
_HEADERS_OF_STATUS = {
    401: {"www-authenticate": "Bearer"},
    408: {"connection": "close"},
    429: {"retry-after": "1"},
    503: {"retry-after": "5"},
}


class ApiError(Exception):
    """A refusal or failure of one request. `param` is the path of the field at fault."""

    def __init__(
        self, message: str, param: str | None = None, *, code: str = "invalid_value"
    ) -> None:
        super().__init__(message)
        self.message = message
        self.param = param
        self.code = code
        self.status = STATUS_OF_CODE[code]
        self.headers = dict(_HEADERS_OF_STATUS.get(self.status, {}))

    def copy(self) -> "ApiError":
        """To keep. A traceback would keep the whole request alive with it."""
        return ApiError(self.message, self.param, code=self.code)

    def body(self) -> dict[str, Any]:
        kind = "server_error" if self.status >= 500 else "invalid_request_error"
        if self.status == 429:
            kind = "rate_limit_error"
        return {
            "error": {"message": self.message, "type": kind, "param": self.param, "code": self.code}
        }
