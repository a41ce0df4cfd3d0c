"""What `engine chat` and `engine complete` share: the sampling flags, and streaming a reply."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import TYPE_CHECKING, Annotated

import typer

from engine.cli.terminal import log_to_stderr, printable
from engine.discovery import Plugins
from engine.plugin import Config, EngineError, setting

if TYPE_CHECKING:
    from engine.api import LLM, RequestOutput, SamplingParams

# Not a `setting`: those lose the spaces and newlines around them, which a stop string needs.
StopStrings = Annotated[
    list[str] | None, typer.Option(metavar="TEXT", help="End the reply here. May be repeated.")
]


@dataclass(frozen=True)
class SamplingSettings:
    max_tokens: int | None = setting(
        None,
        help="The most tokens in a reply. Default: 256 for a completion, no limit in a chat.",
        ge=1,
    )
    temperature: float | None = setting(None, help="0 is greedy. Default: the model's.")
    top_k: int | None = setting(None, help="Draw from this many of the likeliest tokens.")
    top_p: float | None = setting(None, help="Draw from the likeliest tokens with this share.")
    min_p: float | None = setting(None, help="Drop tokens below this fraction of the likeliest.")
    repetition_penalty: float | None = setting(None, help="Above 1, discourages repetition.")
    presence_penalty: float = setting(0.0, help="Lowers the logit of each token already used.")
    frequency_penalty: float = setting(0.0, help="Lowers a token's logit for each use.")
    ignore_eos: bool = setting(False, help="Go on past the end-of-sequence token.")

    def params(self, stop: Sequence[str] | None, max_tokens: int | None) -> SamplingParams:
        """`max_tokens` applies if the user set none."""
        from engine.api import SamplingParams

        settings = replace(self, max_tokens=self.max_tokens or max_tokens)
        return SamplingParams(**asdict(settings), stop=stop)


def load(config: Config, plugins: Plugins) -> LLM:
    from engine.api import LLM

    if config.skip_tokenizer_init:
        raise EngineError("Text needs a tokenizer. Leave out --skip-tokenizer-init.")
    log_to_stderr()
    return LLM._from_config(config, plugins)


def show_reply(deltas: Iterable[RequestOutput], pieces: list[str]) -> None:
    """Print a reply as it comes. `pieces` collects it, so that an interrupted one is not lost."""
    reason = None
    try:
        for delta in deltas:
            text, reason = delta.outputs[0].text, delta.outputs[0].finish_reason
            pieces.append(text)
            print(printable(text) if sys.stdout.isatty() else text, end="", flush=True)
    finally:
        if pieces:
            print(flush=True)
    if reason == "length":
        print("(Cut off by --max-tokens, or by the end of the context.)", file=sys.stderr)
