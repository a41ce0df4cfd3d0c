"""`engine chat`."""

from __future__ import annotations

import io
import signal
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext, suppress
from dataclasses import dataclass

from engine.cli.generation import SamplingSettings, StopStrings, load, show_reply
from engine.cli.signals import own_handlers
from engine.discovery import Plugins
from engine.plugin import Config, EngineError, setting

_KEYS = "/clear starts afresh, Ctrl-C stops a reply, and /exit or Ctrl-D leaves."


@dataclass(frozen=True)
class ChatSettings:
    system_prompt: str | None = setting(None, help="The system message that opens the chat.")


def chat(
    config: Config,
    plugins: Plugins,
    settings: ChatSettings,
    sampling: SamplingSettings,
    stop: StopStrings = None,
) -> None:
    """Talk to a model. Each line of standard input is a message.

    /clear starts afresh, Ctrl-C stops a reply, and /exit or Ctrl-D leaves.
    """
    from engine.api import RequestError

    params = sampling.params(stop, None)
    system = settings.system_prompt
    opening = [{"role": "system", "content": system}] if system else []
    interactive = sys.stdin.isatty()
    with load(config, plugins) as llm:
        if llm._model.chat_template is None:
            raise EngineError(
                f"{config.model} has no chat template. Give one with --chat-template (llama.cpp "
                "has some in models/templates), or use `engine complete`."
            )
        history = opening
        for line in _typed_lines() if interactive else _piped_lines():
            if line.lower() in ("/exit", "/quit"):
                break
            if line.lower() == "/clear":
                history = opening
                continue
            if line.lower() == "/help":
                print(_KEYS, file=sys.stderr)
                continue
            messages = [*history, {"role": "user", "content": line}]
            pieces: list[str] = []
            try:
                with (
                    _stoppable() if interactive else nullcontext(),
                    closing(llm.stream(llm.chat_prompt(messages), params)) as deltas,
                ):
                    show_reply(deltas, pieces)
            except RequestError as error:
                if not interactive:
                    raise
                print(f"Error: {error} /clear starts afresh.", file=sys.stderr)
            if pieces:
                history = [*messages, {"role": "assistant", "content": "".join(pieces)}]


class _Stopped(BaseException):
    """Not a `KeyboardInterrupt`, which SIGTERM raises too, to end the chat."""


@contextmanager
def _stoppable() -> Iterator[None]:
    """Ctrl-C ends only this block."""

    def stop(*_: object) -> None:
        signal.signal(signal.SIGINT, signal.SIG_IGN)  # Until the request has been withdrawn.
        raise _Stopped

    with suppress(_Stopped), own_handlers():
        signal.signal(signal.SIGINT, stop)
        yield


def _typed_lines() -> Iterator[str]:
    with suppress(ImportError):
        import readline  # noqa: F401 - importing it gives `input` editing and history

    print(_KEYS, file=sys.stderr)
    try:
        while True:
            if line := input("> ").strip():
                yield line
    except EOFError:
        print()


def _piped_lines() -> Iterator[str]:
    try:
        yield from filter(None, map(str.strip, io.TextIOWrapper(sys.stdin.buffer, "utf-8-sig")))
    except UnicodeDecodeError:
        raise EngineError("Standard input is not UTF-8 text. Convert it first.") from None
