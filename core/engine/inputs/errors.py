"""The errors that a single request can meet."""

from engine.plugin import EngineError


class RequestError(EngineError, ValueError):
    """The request is at fault. `param` names the argument to change, where there is one."""

    def __init__(self, message: str, param: str | None = None) -> None:
        super().__init__(message)
        self.param = param


class PromptTooLongError(RequestError):
    """The server gives this one a code of its own."""


class EngineStoppedError(EngineError):
    """The engine was closed, or has failed, and serves no more requests."""


def needs_tokenizer(param: str) -> RequestError:
    return RequestError(
        f"Text in `{param}` needs a tokenizer. Use token ids, or drop --skip-tokenizer-init.", param
    )


def check_unicode(text: str, param: str) -> None:
    """Refuse lone surrogates, which JSON and Python strings can hold and UTF-8 cannot."""
    try:
        text.encode()
    except UnicodeEncodeError as error:
        raise RequestError(
            f"`{param}` holds a lone surrogate, U+{ord(text[error.start]):04X}, which is half of "
            "a character. Remove it, or send the whole character.",
            param,
        ) from None
