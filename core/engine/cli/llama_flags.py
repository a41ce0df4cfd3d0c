"""A command line that was written for llama-server, in our spelling."""

import json
import logging
import re
from collections import deque
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from engine.cli.terminal import dashed
from engine.plugin import EngineError

# In these tables, a key is a flag's spellings, and N if it has a value.
SPELLINGS = {
    "-m N": "--model",
    "-c --ctx-size N": "--max-model-len",
    "-np --parallel N": "--max-num-seqs",
    "-t --threads N": "--cpu-threads",
    "-a --alias N": "--served-model-name",
    "-s N": "--seed",
    "--chat-template-file N": "--chat-template",
    "--chat-template-kwargs N": "--default-chat-template-kwargs",
    "-mm N": "--mmproj",
    "--no-mmproj --no-mmproj-auto": '--limit-mm-per-prompt={"image":0}',
    "--embedding --embeddings --rerank --reranking": "--runner=pooling",
}
"""Other names of our flags."""

SAMPLING = {
    "--temp --temperature N": "temperature",
    "--top-k N": "top_k",
    "--top-p N": "top_p",
    "--min-p N": "min_p",
    "--repeat-penalty N": "repetition_penalty",
    "-n --predict --n-predict N": "max_new_tokens",
}
"""Keys of --override-generation-config."""

REPOSITORY = "-hf -hfr --hf-repo N"
FILE = "-hff --hf-file N"
GPU_LAYERS = "-ngl --gpu-layers --n-gpu-layers N"
ONE_CACHE = "-kvu --kv-unified"
USUAL_QUANTIZATION = "Q4_K_M"

NEEDLESS = {
    "--jinja": "The model's chat template is always used.",
    GPU_LAYERS: "The whole model goes on the selected platform's device.",
    "-fa --flash-attn N": "The attention backend is chosen at start-up.",
    "-b --batch-size -ub --ubatch-size N": "--max-num-batched-tokens sets the size of a step.",
    "-tb --threads-batch N": "Prompts and replies use the same threads.",
    "-cb --cont-batching": "Requests are always batched.",
    "--cache-reuse N": "A prompt's start is always reused, and no later part is.",
    ONE_CACHE: "Requests always share one KV cache.",
    "--metrics": "/metrics is always served.",
    "--mlock --mmap --no-mmap": "The platform chooses how weights are held in memory.",
    "--no-webui --no-ui": "The chat page is always served.",
}
"""Flags that are accepted with a note, and why they change nothing."""

INSTEAD = {
    "--no-jinja": "Leave it out: the model's chat template is always used.",
    "-ctk --cache-type-k -ctv --cache-type-v N": "Use --kv-cache-dtype fp8, or leave it out.",
    "-md --model-draft N": "Put it in --speculative-config.",
    "--lora N": "Use --lora-modules NAME=PATH, with a PEFT adapter.",
    "--reasoning-format N": "Leave it out: reasoning is split off unless --reasoning-parser is "
    "none.",
}
"""What to do about a flag that is refused."""

_TABLES = (SPELLINGS, SAMPLING, NEEDLESS, INSTEAD)
_KEYS = {
    flag: key
    for table in (*_TABLES, (REPOSITORY, FILE))
    for key in table
    for flag in key.removesuffix(" N").split()
}
# The values that leave the choice to the server.
_AUTOMATIC = {
    "--max-model-len": ("0",),
    "--max-num-seqs": ("-1",),
    "--cpu-threads": ("-1", "0"),
    "--seed": ("-1",),
}
_OVERRIDE = "--override-generation-config"

Given = dict[str, tuple[str, str]]  # By a key of the tables: the flag as typed, and its value.


def translate(arguments: Sequence[str], flags: Mapping[str, Any]) -> list[str]:
    """`flags` are the command's own, which win. Raises `EngineError` with advice."""
    kept, given = list[str](), Given()
    words = deque(arguments)
    while words and words[0] != "--":
        typed, equals, value = (word := words.popleft()).partition("=")
        if typed == "--seed" and (value or (words and words[0])) in _AUTOMATIC[typed]:
            typed = "-s"  # Ours has the same name, but no value for "random".
        if (flag := dashed(typed)) in flags or flag not in _KEYS:
            kept.append(word)
            if flag in flags and words and not (equals or flags[flag].is_flag):
                kept.append(words.popleft())  # Its value, whatever that looks like.
            continue
        key = _KEYS[flag]
        if advice := INSTEAD.get(key):
            raise EngineError(f"There is no setting like llama-server's {flag}. {advice}")
        if key == _KEYS["-fa"]:  # Older scripts give it no value.
            value = words.popleft() if words and words[0] in ("on", "off", "auto") else value
        elif key.endswith(" N"):
            value = words.popleft() if words and not equals else value
            if not value:
                raise EngineError(f"{flag} needs a value.")
        given[key] = flag, value
    ours = [*_model(given), *_device(given), *_sampling(given), *_respelt(given, flags)]
    named = [dashed(word.partition("=")[0]) for word in (*kept, *ours)]
    for flag in ("--model", _OVERRIDE):
        if named.count(flag) > 1 and any(word.startswith(f"{flag}=") for word in ours):
            raise EngineError(f"{flag} is given twice, once in llama-server's words. Keep one.")
    return [*kept, *ours, *words]


def _model(given: Given) -> Iterator[str]:
    flag, file = given.get(FILE, ("", ""))
    if REPOSITORY in given:
        repository, _, quantization = given[REPOSITORY][1].partition(":")
        stem = re.sub(r"(-\d{5}-of-\d{5})?\.gguf$", "", file, flags=re.IGNORECASE)
        yield f"--model={repository}:{stem or quantization or USUAL_QUANTIZATION}"
    elif file:
        raise EngineError(f"{flag} names a file in a repository. Name that with -hf.")


def _device(given: Given) -> Iterator[str]:
    """No layers on a GPU chooses the platform. With any, threads hardly matter."""
    if GPU_LAYERS not in given:
        return
    if given[GPU_LAYERS][1] == "0":
        del given[GPU_LAYERS]
        yield "--platform=cpu"
    elif threads := given.pop(_KEYS["-t"], None):
        _note(threads[0], "It is left out beside -ngl. To insist, use --cpu-threads.")


def _sampling(given: Given) -> Iterator[str]:
    values = {}
    for key, name in SAMPLING.items():
        if key in given:
            flag, text = given[key]
            try:
                value = (int if name in ("top_k", "max_new_tokens") else float)(text)
            except ValueError:
                raise EngineError(f"{flag} takes a number, not {text!r}.") from None
            if (name, value) != ("max_new_tokens", -1):
                values[name] = value
    if values:
        yield f"{_OVERRIDE}={json.dumps(values)}"


def _respelt(given: Given, flags: Mapping[str, Any]) -> Iterator[str]:
    for key, (flag, value) in given.items():
        if key in NEEDLESS:
            _note(flag, NEEDLESS[key])
        if (ours := SPELLINGS.get(key)) is None:
            continue
        if ours.partition("=")[0] not in flags:
            yield flag  # To be refused as it was typed.
        elif not value:
            yield ours
        elif ours == "--served-model-name":
            yield from (f"{ours}={name}" for name in value.split(","))
        elif value not in _AUTOMATIC.get(ours, ()):
            yield f"{ours}={_each_slots(value, given) if ours == '--max-model-len' else value}"


def _each_slots(context: str, given: Given) -> str:
    """llama-server's slots share out its context, unless they have one cache."""
    _, slots = given.get(_KEYS["-np"], ("", ""))
    if ONE_CACHE in given or not re.fullmatch(r"\d{1,9} [1-9]\d{0,8}", f"{context} {slots}"):
        return context
    return str(int(context) // int(slots))


def _note(flag: str, why: str) -> None:
    logging.getLogger("engine").warning("llama-server's %s changes nothing here. %s", flag, why)
