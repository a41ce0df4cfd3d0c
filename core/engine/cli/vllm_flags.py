"""A command line that was written for vLLM, in our spelling."""

from collections.abc import Mapping, Sequence
from itertools import islice
from typing import Any

from engine.cli.terminal import dashed
from engine.discovery import vllm


def translate(arguments: Sequence[str], flags: Mapping[str, Any]) -> list[str]:
    """`flags` are the command's own. Raises `EngineError` with advice for one that we lack."""
    result: list[str] = []
    words = iter(arguments)
    last_flag = None
    for word in words:
        if word == "--":
            return [*result, word, *words]
        typed, equals, value = word.partition("=")
        if not word.startswith("-"):
            # vLLM takes `--lora-modules a=x b=y`, where typer wants the flag before each value.
            last_flag = last_flag if last_flag == "--lora-modules" and equals else None
            result += [last_flag, word] if last_flag else [word]
            continue
        last_flag = dashed(typed)
        if vllm.SPELLINGS.get(last_flag) in flags:
            last_flag = vllm.SPELLINGS[last_flag]
        if last_flag in flags:
            result.append(last_flag + equals + value)
            if not equals and not flags[last_flag].is_flag:
                result += islice(words, 1)  # Its value, whatever that looks like.
        elif not vllm.is_needless(last_flag.removeprefix("--").replace("-", "_")):
            result.append(word)
    return result
