"""What a request may ask for. The checks here need no model."""

import reprlib
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, fields
from enum import StrEnum
from numbers import Integral, Real
from typing import Any

from engine.inputs.arguments import explains_fields
from engine.inputs.errors import RequestError, check_unicode

MAX_N = 1024
MAX_STOP_STRINGS = 64
MAX_STOP_LENGTH = 1024
MAX_STOP_TOKEN_IDS = 1024
MAX_BAD_WORDS = 1024
MAX_BAD_WORD_LENGTH = 128

# Inclusive. Within these, a penalised or biased logit stays finite in float32.
_REALS = {
    "temperature": (0, 1000),
    "top_p": (0, 1),
    "min_p": (0, 1),
    "presence_penalty": (-2, 2),
    "frequency_penalty": (-2, 2),
    "repetition_penalty": (0.001, 1000),
}
_INTEGERS = {
    "n": (1, MAX_N),
    "top_k": (-1, 2**63 - 1),
    "seed": (-(2**63), 2**64 - 1),
    "min_tokens": (0, 2**63 - 1),
    "max_tokens": (0, 2**63 - 1),
    "logprobs": (0, 2**31 - 1),
    "prompt_logprobs": (0, 2**31 - 1),
}
_FLAGS = ("include_stop_str_in_output", "ignore_eos", "skip_special_tokens")
_NEVER_NONE = ("n", "presence_penalty", "frequency_penalty", "min_tokens")


class RequestOutputKind(StrEnum):
    """What each output of a stream holds."""

    CUMULATIVE = "cumulative"
    """Everything so far."""
    DELTA = "delta"
    """What is new, for the choices that have anything new."""
    FINAL_ONLY = "final_only"
    """There is one output, at the end."""


@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """A form that the reply must have. Give exactly one."""

    json: Mapping[str, Any] | str | None = None
    """A JSON schema, or its text."""
    json_object: bool = False
    regex: str | None = None
    choice: Sequence[str] | None = None
    grammar: str | None = None
    """A grammar in llguidance's Lark syntax, or in GBNF."""

    def __post_init__(self) -> None:
        values = [getattr(self, field.name) for field in fields(self)]
        if sum(value is not None and value is not False for value in values) != 1:
            raise RequestError(
                "`structured_outputs` takes exactly one of json, json_object, regex, choice and "
                "grammar.",
                "structured_outputs",
            )


@explains_fields
@dataclass(kw_only=True)
class SamplingParams:
    """How to generate. Where `temperature`, `top_k`, `top_p`, `min_p` or `repetition_penalty` is
    None, the model's generation_config.json decides, and failing that it has no effect."""

    n: int = 1
    temperature: float | None = None
    top_k: int | None = None
    top_p: float | None = None
    min_p: float | None = None
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float | None = None
    seed: int | None = None
    stop: str | Sequence[str] | None = None
    stop_token_ids: Sequence[int] | None = None
    include_stop_str_in_output: bool = False
    ignore_eos: bool = False
    min_tokens: int = 0
    max_tokens: int | None = 16
    """None: until the context is full."""
    logprobs: int | None = None
    prompt_logprobs: int | None = None
    logit_bias: Mapping[int, float] | None = None
    allowed_token_ids: Sequence[int] | None = None
    """No other token is drawn, not even EOS."""
    bad_words: Sequence[str] | None = None
    """The token that would complete one of these is never drawn."""
    skip_special_tokens: bool = True
    structured_outputs: StructuredOutputsParams | None = None
    output_kind: RequestOutputKind = RequestOutputKind.CUMULATIVE

    def __post_init__(self) -> None:
        for name, bounds in (_REALS | _INTEGERS).items():
            value = getattr(self, name)
            if value is not None or name in _NEVER_NONE:
                check = _real if name in _REALS else _integer
                setattr(self, name, check(value, name, *bounds))
        for name in _FLAGS:
            if not isinstance(getattr(self, name), bool):
                raise _wrong(name, "True or False", getattr(self, name))
        if self.max_tokens is not None and self.min_tokens > self.max_tokens:
            raise _wrong("min_tokens", f"at most max_tokens ({self.max_tokens})", self.min_tokens)
        if not isinstance(self.structured_outputs, StructuredOutputsParams | None):
            raise _wrong("structured_outputs", "a StructuredOutputsParams", self.structured_outputs)
        if self.output_kind not in list(RequestOutputKind):
            raise _wrong("output_kind", "a RequestOutputKind", self.output_kind)
        self.stop = _stop_strings(self.stop)
        self.stop_token_ids = [
            _integer(token, "stop_token_ids", 0, 2**31 - 1)
            for token in _list(self.stop_token_ids, "stop_token_ids", MAX_STOP_TOKEN_IDS)
        ]
        if self.logit_bias is not None:
            self.logit_bias = _logit_bias(self.logit_bias)
        if self.seed == -1:  # To vLLM and llama-server, it asks for a random one.
            self.seed = None
        if self.allowed_token_ids is not None:
            self.allowed_token_ids = _allowed_token_ids(self.allowed_token_ids)
        if self.bad_words is not None:
            self.bad_words = _bad_words(self.bad_words)


def _allowed_token_ids(given: object) -> list[int]:
    if not (tokens := _list(given, "allowed_token_ids", 2**20)):
        raise _wrong("allowed_token_ids", "left out, or have at least one id", tokens)
    return [_integer(token, "allowed_token_ids", 0, 2**31 - 1) for token in tokens]


def _bad_words(given: object) -> list[str]:
    words = _list([given] if isinstance(given, str) else given, "bad_words", MAX_BAD_WORDS)
    for word in words:
        if not isinstance(word, str) or not word.strip() or len(word) > MAX_BAD_WORD_LENGTH:
            expected = f"strings of up to {MAX_BAD_WORD_LENGTH} characters that are not blank"
            raise _wrong("bad_words", expected, word)
        check_unicode(word, "bad_words")
    return words


def _stop_strings(stop: object) -> list[str]:
    strings = _list([stop] if isinstance(stop, str) else stop, "stop", MAX_STOP_STRINGS)
    for string in strings:
        if not isinstance(string, str) or not 0 < len(string) <= MAX_STOP_LENGTH:
            raise _wrong("stop", f"strings of 1 to {MAX_STOP_LENGTH:,} characters", string)
        check_unicode(string, "stop")
    return strings


def _logit_bias(biases: object) -> dict[int, float]:
    if not isinstance(biases, Mapping):
        raise _wrong("logit_bias", "a mapping from token ids to numbers", biases)
    checked = {}
    for key, bias in biases.items():
        # JSON has only strings for keys.
        spelt = isinstance(key, str) and len(key) <= 10 and key.strip().isdecimal()
        token = int(key) if spelt else key
        if not isinstance(token, Integral) or not 0 <= int(token) < 2**31:
            raise _wrong("logit_bias", "keyed by token ids", key)
        checked[int(token)] = _real(bias, "logit_bias", -100, 100)
    return checked


def _list(values: object, name: str, limit: int) -> list[Any]:
    if values is None:
        return []
    if not isinstance(values, Iterable):
        raise _wrong(name, "a list", values)
    items = list(values)
    if len(items) > limit:
        raise RequestError(f"`{name}` has {len(items):,} entries; the limit is {limit:,}.", name)
    return items


def _real(value: Any, name: str, low: float, high: float) -> float:
    is_number = isinstance(value, Real) and not isinstance(value, bool)
    if not (is_number and low <= value <= high):  # Also true of NaN.
        raise _wrong(name, f"a number from {low} to {high}", value)
    return float(value)


def _integer(value: Any, name: str, low: float, high: float) -> int:
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise _wrong(name, "a whole number", value)
    number = int(value)
    if not low <= number <= high:
        raise _wrong(name, f"at least {low:,}" if number < low else f"at most {high:,}", number)
    return number


def _wrong(name: str, expected: str, value: object) -> RequestError:
    huge = isinstance(value, int) and value.bit_length() > 128  # Python may refuse to print it.
    shown = "a number so large" if huge else reprlib.repr(value)
    return RequestError(f"`{name}` must be {expected}, not {shown}.", name)


@dataclass(frozen=True, kw_only=True)
class PoolingParams:
    """What a request to `embed`, `classify` or `score` may ask for."""

    dimensions: int | None = None
    """Keep this many of an embedding's first elements. It is normalised after that."""
    use_activation: bool = True
    """False leaves out the model's last step: normalising, the softmax or the sigmoid."""
    truncate_prompt_tokens: int | None = None
    """Cut the end off a longer input, and keep its special tokens. -1: at the model's context."""
    prompt_name: str | None = None
    """Which of the model's own prompts, such as "query", to put in front of each text."""
    cache_salt: str | None = None
    """For every input that has none of its own, as those of `score` cannot."""
    instruction: str | None = None
    """What a reranker is to judge by, if its prompt has a place for that."""

    def __post_init__(self) -> None:
        for name, also in (("dimensions", None), ("truncate_prompt_tokens", -1)):
            value = getattr(self, name)
            whole = isinstance(value, Integral) and not isinstance(value, bool)
            if value is not None and not (whole and (value > 0 or value == also)):
                rest = f", or {also}" if also else ""
                raise RequestError(f"`{name}` must be a whole number above 0{rest}.", name)
        if not isinstance(self.use_activation, bool):
            raise RequestError("`use_activation` must be true or false.", "use_activation")
        for name in ("prompt_name", "instruction"):
            if not isinstance(getattr(self, name), str | None):
                raise RequestError(f"`{name}` must be a string.", name)
