"""From a prompt and its parameters to a request that is known to suit the model."""

from __future__ import annotations

import itertools
import operator
import random
import reprlib
import time
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from engine.grammar.constraints import ConstraintCompiler, ConstraintSpec
from engine.grammar.forms import is_users_grammar
from engine.inputs.chat_template import load_chat_template
from engine.inputs.context_limit import ContextLimit
from engine.inputs.errors import PromptTooLongError, RequestError, needs_tokenizer
from engine.inputs.image_prompts import ImagePrompts, listed_images
from engine.inputs.pair_prompts import PairPrompts, pair_prompts
from engine.inputs.params import SamplingParams
from engine.inputs.prompts import Prompt, cache_salt, prompt_parts
from engine.inputs.sampling_defaults import NEUTRAL, SamplingDefaults
from engine.inputs.tokenizer import ModelTokenizer, unquoted
from engine.models.decoder.pooling import PoolingSpec
from engine.models.decoder.vision import VisionSpec
from engine.models.lora.peft_files import adapter_paths
from engine.models.registry import model_spec
from engine.outputs.request import Choice, Request
from engine.plugin import Config, EngineError
from engine.scheduler import Sampling, Sequence

if TYPE_CHECKING:
    from numpy import ndarray

    from engine.models.checkpoint.checkpoint import Checkpoint

_USES = {
    "generate": ("writes text", "`generate` or `chat` (/v1/completions, /v1/chat/completions)"),
    "embed": ("makes embeddings", "`embed` or `score` (/v1/embeddings, /v1/rerank)"),
    "classify": ("classifies texts", "`classify` or `score` (/classify, /v1/rerank)"),
}
_COUNTED_CHARS = 2**16  # Up to this, the refusal of a long prompt gives its exact length.
_COLDEST = 1e-5  # A temperature below this is greedy; dividing by it could overflow.
_SMALLEST_TOP_P = 1e-30  # Keeps just the likeliest token, and is not zero in float32.
_CHOICE_SEED_STRIDE = 0xD1342543DE82EF95  # Large, so that choices share no seed with seed + 1.


def wrong_task(has: str, asked: str) -> RequestError:
    what, where = _USES[has]
    return RequestError(f"This model {what}, and cannot {asked}. Use {where}.", "model")


class InputProcessor:
    """Everything here may run on any thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: ModelTokenizer | None,
        limit: ContextLimit,
        config: Config,
        defaults: SamplingDefaults,
    ) -> None:
        self.spec = spec = model_spec(checkpoint)
        _check_runner(config.runner, spec.task)
        self.tokenizer = tokenizer
        self.context = limit.tokens
        self._limit = limit
        self.images: ImagePrompts | None = None
        if isinstance(spec, VisionSpec) and tokenizer:
            self.images = ImagePrompts(spec, tokenizer, config)
        self.pairs: PairPrompts | None = None
        if isinstance(spec, PoolingSpec) and spec.pooling.chat_pairs and tokenizer:
            template = load_chat_template(checkpoint, tokenizer.named_tokens, config.chat_template)
            self.pairs = pair_prompts(spec.pooling, tokenizer, template)
        self._adapters = list(adapter_paths(config))
        self._vocab_size = spec.vocab_size
        self._seeds = random.Random(config.seed)
        self._ids = itertools.count()
        self.defaults = defaults.over(checkpoint.read_json("generation_config.json"))
        self._most_tokens = defaults.max_tokens
        self._constraints = ConstraintCompiler(checkpoint, tokenizer)

    def require(self, task: str) -> None:
        """Refuse what the model is not for."""
        if task != self.spec.task:
            raise wrong_task(self.spec.task, task)

    def new_id(self) -> str:
        return str(next(self._ids))

    def prepare(
        self, prompt: Prompt, params: SamplingParams, request_id: str | None, adapter: str | None
    ) -> Request:
        """Raises `RequestError` for whatever is wrong with it."""
        self.require("generate")
        if not isinstance(params, SamplingParams):
            raise RequestError("`sampling_params` must be a SamplingParams.", "sampling_params")
        params = replace(params)  # A checked copy: the caller may have changed it, or may yet.
        parts, arrival = prompt_parts(prompt), time.monotonic()
        name = self.new_id() if request_id is None else request_id
        inputs: dict[str, Any] = {} if adapter is None else {"adapters": self._number(adapter)}
        expanded, tiles = self._with_images(parts)
        ids = self._tokenize(expanded)
        if not ids:
            raise RequestError("The prompt is empty. Give at least one token.", "prompt")
        if len(ids) + (params.max_tokens != 0) > self.context:
            raise self._too_long(len(ids))
        salt = cache_salt(parts)
        spans, extra = self.images.spans(ids, tiles, salt) if self.images and tiles else ([], {})
        inputs |= extra

        sampling, limits = self._sampling(params), ConstraintSpec.of(params)
        constraint = self._constraints.compile(limits) if limits else None
        # The decoder must not trim a space that the user's own grammar asked for.
        continues = not parts.get("new_turn") or is_users_grammar(params.structured_outputs)
        choices = []
        for index in range(params.n):
            if index:
                seed = sampling.seed + _CHOICE_SEED_STRIDE
                sampling = replace(sampling, seed=seed, prompt_logprobs=None)
                constraint = constraint and constraint.copy()
            seq = Sequence(
                ids,
                sampling,
                cache_salt=salt,
                constraint=constraint,
                token_inputs=inputs,
                images=spans,
            )
            choices.append(Choice(seq, params, self.tokenizer, continues=continues))
        text = unquoted(parts["prompt"]) if "prompt" in parts else None
        return Request(name, text, ids, params, self.tokenizer, choices, arrival, limits)

    def tokenize(self, parts: Mapping[str, Any]) -> list[int]:
        """The tokens of a prompt. One that is far past the context is refused unread."""
        return self._tokenize(self._with_images(parts)[0])

    def _with_images(self, parts: Mapping[str, Any]) -> tuple[Mapping[str, Any], list[ndarray]]:
        """The prompt with its images' tokens in it, and their tiles."""
        if not (images := listed_images(parts)):
            return parts, []
        if self.tokenizer is None:
            raise needs_tokenizer("prompt")
        if self.images is None:
            raise RequestError("The model reads text only. Leave the images out.", "prompt")
        if "prompt_token_ids" in parts:
            raise RequestError("A prompt with images must be text, not token ids.", "prompt")
        text, tiles = self.images.expand(parts["prompt"], images)
        return {**parts, "prompt": text}, tiles

    def _number(self, adapter: str) -> int:
        if not isinstance(adapter, str):
            raise RequestError(
                "`lora_request` must be the name of an adapter. Load it at start-up, with "
                'lora_modules=["NAME=PATH"].',
                "lora_request",
            )
        if adapter not in self._adapters:
            names = " or ".join(map(repr, self._adapters)) or "--lora-modules to load it"
            raise RequestError(
                f"There is no adapter named {reprlib.repr(adapter)}. Use {names}.", "lora_request"
            )
        return 1 + self._adapters.index(adapter)

    def _tokenize(self, parts: Mapping[str, Any]) -> list[int]:
        if "prompt_token_ids" in parts:
            if len(ids := parts["prompt_token_ids"]) > self.context:
                raise self._too_long(len(ids))
            return self.token_ids(ids, "prompt")
        if self.tokenizer is None:
            raise needs_tokenizer("prompt")
        text = parts["prompt"]
        if len(text) > _COUNTED_CHARS and self.tokenizer.clip(text, self.context) != text:
            raise self._too_long(None)
        ids = self.tokenizer.encode(text, parts.get("add_special_tokens", True))
        return self.token_ids(ids, "prompt")

    def _sampling(self, params: SamplingParams) -> Sampling:
        given = {name: getattr(params, name) for name in NEUTRAL}
        value = self.defaults | {name: v for name, v in given.items() if v is not None}
        if params.stop and self.tokenizer is None:
            raise needs_tokenizer("stop")
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._vocab_size:
                raise RequestError(f"`{name}` must be at most {self._vocab_size:,}.", name)
        for name in ("logit_bias", "allowed_token_ids"):
            self.token_ids(getattr(params, name) or (), name)
        stops = frozenset(self.token_ids(params.stop_token_ids or (), "stop_token_ids"))
        most = self.context if params.max_tokens is None else params.max_tokens
        return Sampling(
            max_tokens=min(most, self._most_tokens or most),
            min_tokens=params.min_tokens,
            stop_token_ids=stops if params.ignore_eos else stops | self._constraints.eos_ids,
            temperature=value["temperature"] if value["temperature"] >= _COLDEST else 0.0,
            top_k=value["top_k"] if 0 < value["top_k"] < self._vocab_size else 0,
            top_p=max(value["top_p"], _SMALLEST_TOP_P),
            min_p=value["min_p"],
            seed=self._seeds.getrandbits(64) if params.seed is None else params.seed,
            repetition_penalty=value["repetition_penalty"],
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logit_bias=params.logit_bias or {},
            logprobs=params.logprobs,
            prompt_logprobs=params.prompt_logprobs,
        )

    def token_ids(self, values: Iterable[Any], param: str) -> list[int]:
        try:
            ids = list(map(operator.index, values))
        except TypeError:
            raise RequestError(
                f"`{param}` must be one text, or one list of integers. To make a prompt of "
                "messages, use `chat_prompt`.",
                param,
            ) from None
        if ids and not 0 <= min(ids) <= max(ids) < self._vocab_size:
            index = next(i for i, token in enumerate(ids) if not 0 <= token < self._vocab_size)
            raise RequestError(
                f"Token {index} of `{param}` is not in the model's vocabulary, whose ids run from "
                f"0 to {self._vocab_size - 1}.",
                param,
            )
        return ids

    def _too_long(self, length: int | None) -> RequestError:
        # LiteLLM, LangChain and Claude Code know an overflow by these words, and read the numbers.
        count = f"more than {self.context:,} tokens"
        if length:
            count = f"{length} tokens > {self.context - 1} maximum"
        return PromptTooLongError(
            f"The prompt is too long: {count}. The model's context is {self.context:,}, reply "
            f"included. {self._limit.remedy(length and length + 1)}",
            "prompt",
        )


def check_small_files(defaults: SamplingDefaults, checkpoint: Checkpoint) -> None:
    """Refuse the wrong kind of model, or sampling defaults or a chat template that cannot be read.
    It needs no weights."""
    _check_runner(checkpoint.config.runner, model_spec(checkpoint).task)
    defaults.over(checkpoint.read_json("generation_config.json"))
    if not checkpoint.config.skip_tokenizer_init:
        load_chat_template(checkpoint, {}, checkpoint.config.chat_template)


def _check_runner(runner: str, task: str) -> None:
    if runner not in ("auto", "generate" if task == "generate" else "pooling"):
        remedy = "Leave it out"
        if task == "generate":
            remedy += ", or to embed with this model add sentence-transformers' modules.json to it"
        raise EngineError(
            f"--runner is {runner}, but by its files this model {_USES[task][0]}. {remedy}."
        )
