"""The flags of `engine bench`. Light to import, so that `--help` is quick."""

from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from engine.plugin import setting

MAX_PROMPTS = 100_000
MAX_LENGTH = 2**20


@dataclass(frozen=True)
class Workload:
    dataset_name: Literal["random", "shared_prefix", "jsonl"] | None = setting(
        None, help="Default: jsonl with --dataset-path, shared_prefix with --prefix-len, or random."
    )
    dataset_path: Path | None = setting(
        None, help='A JSONL file. Each line has "prompt" or "messages", and may have "max_tokens".'
    )
    input_len: int = setting(
        128, help="Random tokens in a prompt, after any shared prefix.", ge=1, le=MAX_LENGTH
    )
    output_len: int = setting(128, help="Tokens in a reply.", ge=1, le=MAX_LENGTH)
    prefix_len: int | None = setting(
        None, help="Tokens in the shared prefix. Default: 1024.", ge=1, le=MAX_LENGTH
    )
    temperature: float = setting(0.0, help="0 is greedy.", ge=0)
    top_p: float = setting(1.0, help="Sample from this share of the probability.", gt=0, le=1)
    ignore_eos: bool = setting(True, help="Make every reply run to its full length.")


@dataclass(frozen=True)
class Batches:
    batch_size: int = setting(1, help="Requests that are sent together.", ge=1, le=MAX_PROMPTS)
    num_iters: int = setting(5, help="Batches to measure.", ge=1, le=MAX_PROMPTS)
    num_iters_warmup: int = setting(1, help="Batches to run first.", ge=0, le=MAX_PROMPTS)


@dataclass(frozen=True)
class Amount:
    num_prompts: int | None = setting(
        None,
        help="Requests in a run. Default: the whole file; or 4 x --max-concurrency; or 64.",
        ge=1,
        le=MAX_PROMPTS,
    )


@dataclass(frozen=True)
class Load:
    max_concurrency: int | None = setting(
        None, help="The most requests in flight. Default: no limit.", ge=1
    )
    request_rate: float | None = setting(
        None, help="Poisson arrivals a second. Default: all at once.", gt=0
    )


@dataclass(frozen=True)
class Loads:
    max_concurrency: str | None = setting(
        None, help="Values to try. Default: 1,2,4,8,16, unless --request-rate is given."
    )
    request_rate: str | None = setting(None, help="Poisson arrivals a second to try: 0.5,1,2.")
    vary: tuple[str, ...] = setting(
        (), help="An engine setting and values to try: quantization=none,int8. May be repeated."
    )


@dataclass(frozen=True)
class Target:
    base_url: str | None = setting(
        None, help="An OpenAI-compatible server. Default: start `engine serve MODEL`."
    )
    endpoint: Literal["/v1/completions", "/v1/chat/completions"] = setting(
        "/v1/completions", help="Where prompts go. Messages always go to the chat endpoint."
    )
    api_key: str | None = setting(None, help="The server's key.")
    served_model_name: str | None = setting(
        None, help="The model to ask --base-url for. Default: MODEL, or the first that it lists."
    )
    same_machine: bool = setting(
        False,
        help="--base-url runs here, with MODEL's weights as --dtype or --quantization say: "
        "show its share of this machine's limit.",
    )
    request_timeout: float = setting(600.0, help="Seconds until a request counts as failed.", gt=0)
    goodput: tuple[str, ...] = setting(
        (), help="Limits in ms that a good request keeps: ttft:500,tpot:50,e2el:5000."
    )


@dataclass(frozen=True)
class Launches:
    num_iters_cold: int = setting(1, help="Cold launches.", ge=0, le=100)
    num_iters_warm: int = setting(3, help="Warm launches.", ge=1, le=100)


@dataclass(frozen=True)
class Output:
    output_json: Path | None = setting(None, help="Write the results to this file.")
    plot: Path | None = setting(None, help="Draw them in this .png, .svg or .pdf file.")
