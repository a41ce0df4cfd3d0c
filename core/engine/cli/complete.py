"""`engine complete`."""

import sys
from typing import Annotated

import typer

from engine.cli.generation import SamplingSettings, StopStrings, load, show_reply
from engine.discovery import Plugins
from engine.plugin import Config, EngineError

_MAX_TOKENS = 256


def complete(
    config: Config,
    plugins: Plugins,
    sampling: SamplingSettings,
    prompt: Annotated[
        str | None,
        typer.Argument(metavar="PROMPT", help="The text to continue; - reads standard input."),
    ] = None,
    stop: StopStrings = None,
) -> None:
    """Continue a prompt. Only the new text goes to standard output."""
    if prompt is None:
        raise typer.BadParameter("Give MODEL, and then the text to continue.", param_hint="PROMPT")
    params = sampling.params(stop, _MAX_TOKENS)
    if prompt == "-":
        try:
            prompt = sys.stdin.buffer.read().decode("utf-8-sig").replace("\r\n", "\n")
        except UnicodeDecodeError:
            raise EngineError("Standard input is not UTF-8 text. Convert it first.") from None
    with load(config, plugins) as llm:
        show_reply(llm.stream(prompt, params), [])
