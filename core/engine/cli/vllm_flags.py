"""A command line that was written for vLLM, in our spelling."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from engine.cli.terminal import dashed
from engine.discovery.settings import is_needless
from engine.discovery.vllm import SPELLINGS
from engine.plugin import EngineError

_LISTS = ("--served-model-name", "--api-key", "--allowed-hosts", "--allowed-origins")


def translate(arguments: Sequence[str], flags: Mapping[str, Any]) -> list[str]:
    """`flags` are the command's own. Raises `EngineError` with advice for one that we lack."""
    result: list[str] = []
    words = iter(arguments)
    last_flag = switch = None
    lists = [flag for flag in _LISTS if flag in flags and flags[flag].multiple]
    has_model = any(word.partition("=")[0] == "--model" for word in arguments)
    for word in words:
        if switch and word.lower() in ("true", "false"):  # It would be taken for MODEL or PROMPT.
            name = switch.removeprefix("--").removeprefix("no-")
            raise EngineError(f"{switch} takes no value. Write --{name} or --no-{name}.")
        switch = None
        if word == "--":
            return [*result, word, *words]
        typed, equals, value = word.partition("=")
        if not word.startswith("-"):
            # vLLM takes `--lora-modules a=x b=y` and, after MODEL, `--api-key a b`, where typer
            # wants the flag before each value.
            is_adapter = last_flag == "--lora-modules" and equals
            if not (is_adapter or (has_model and last_flag in lists)):
                last_flag = None
                has_model = (
                    has_model or word not in ("serve", "run-batch", "run_batch") or bool(result)
                )
            result += [last_flag, word] if last_flag else [word]
            continue
        last_flag = dashed(typed)
        if SPELLINGS.get(last_flag) in flags:
            last_flag = SPELLINGS[last_flag]
        if last_flag in flags:
            result.append(last_flag + equals + value)
            if not equals and not flags[last_flag].is_flag:
                result += islice(words, 1)  # Its value, whatever that looks like.
            switch = last_flag if flags[last_flag].secondary_opts else None
        elif last_flag in ("--host", "--port") and "--base-url" in flags:
            raise EngineError(f"In place of {last_flag}, use --base-url http://HOST:PORT.")
        elif is_needless(last_flag.removeprefix("--").replace("-", "_"), value if equals else True):
            switch = None if equals else last_flag
        else:
            result.append(word)
    return result
