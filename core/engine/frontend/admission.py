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

from engine.frontend.chat_template import load_chat_template
from engine.frontend.context_limit import ContextLimit
from engine.frontend.errors import PromptTooLongError, RequestError, needs_tokenizer
from engine.frontend.grammar.forms import is_users_grammar
from engine.frontend.grammar.masks import GrammarCompiler
from engine.frontend.image_prompts import ImagePrompts, listed_images
from engine.frontend.params import SamplingParams
from engine.frontend.prompts import Prompt, cache_salt, prompt_parts
from engine.frontend.request import Choice, Request
from engine.frontend.tokenizer import ModelTokenizer, unquoted
from engine.models.lora_adapters.peft_files import adapter_paths
from engine.models.vision.spec import VisionSpec
from engine.plugin import Config, EngineError
from engine.scheduler import Sampling, Sequence

if TYPE_CHECKING:
    from numpy import ndarray

    from engine.models.checkpoints.checkpoint import Checkpoint

_USES = {
    "generate": ("writes text", "`generate` or `chat` (/v1/completions, /v1/chat/completions)"),
    "embed": ("makes embeddings", "`embed` or `score` (/v1/embeddings, /v1/rerank)"),
    "classify": ("classifies texts", "`classify` or `score` (/classify, /v1/rerank)"),
}
_NEUTRAL = {"temperature": 1.0, "top_k": 0, "top_p": 1.0, "min_p": 0.0, "repetition_penalty": 1.0}
_COUNTED_CHARS = 2**16  # Up to this, the refusal of a long prompt gives its exact length.
_COLDEST = 1e-5  # A temperature below this is greedy; dividing by it could overflow.
_SMALLEST_TOP_P = 1e-30  # Keeps just the likeliest token, and is not zero in float32.
_CHOICE_SEED_STRIDE = 0xD1342543DE82EF95  # Large, so that choices share no seed with seed + 1.


class Admission:
    """Everything here may run on any thread."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        tokenizer: ModelTokenizer | None,
        limit: ContextLimit,
        config: Config,
    ) -> None:
        self.spec = spec = checkpoint.spec
        self.tokenizer = tokenizer
        self.context = limit.tokens
        self._limit = limit
        self.images: ImagePrompts | None = None
        if isinstance(spec, VisionSpec) and tokenizer:
            self.images = ImagePrompts(spec, tokenizer, config)
        self._adapters = list(adapter_paths(config))
        self._vocab_size = checkpoint.vocab_size
        self._seeds = random.Random(config.seed)
        self._ids = itertools.count()
        generation = checkpoint.read_json("generation_config.json")
        self._defaults = _defaults(generation)
        self._eos_ids = _eos_ids(generation, checkpoint, tokenizer)
        self._grammars = (
            GrammarCompiler(tokenizer, self._vocab_size, self._eos_ids) if tokenizer else None
        )

    def require(self, task: str) -> None:
        """Refuse what the model is not for."""
        if task != self.spec.task:
            what, where = _USES[self.spec.task]
            raise RequestError(f"This model {what}, and cannot {task}. Use {where}.", "model")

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

        sampling, grammar = self._sampling(params), None
        if params.structured_outputs is not None:
            if self._grammars is None:
                raise needs_tokenizer("structured_outputs")
            grammar = self._grammars.compile(params.structured_outputs)
        # The decoder must not trim a space that the user's own grammar asked for.
        continues = not parts.get("new_turn") or is_users_grammar(params.structured_outputs)
        choices = []
        for index in range(params.n):
            if index:
                seed = sampling.seed + _CHOICE_SEED_STRIDE
                sampling = replace(sampling, seed=seed, prompt_logprobs=None)
                grammar = grammar and grammar.copy()
            seq = Sequence(
                ids,
                sampling,
                cache_salt=salt,
                constraint=grammar,
                token_inputs=inputs,
                images=spans,
            )
            choices.append(Choice(seq, params, self.tokenizer, continues=continues))
        text = unquoted(parts["prompt"]) if "prompt" in parts else None
        return Request(name, text, ids, params, self.tokenizer, choices, arrival)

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
        given = {name: getattr(params, name) for name in _NEUTRAL}
        value = self._defaults | {name: v for name, v in given.items() if v is not None}
        if params.stop and self.tokenizer is None:
            raise needs_tokenizer("stop")
        for name in ("logprobs", "prompt_logprobs"):
            if (getattr(params, name) or 0) > self._vocab_size:
                raise RequestError(f"`{name}` must be at most {self._vocab_size:,}.", name)
        self.token_ids(params.logit_bias or (), "logit_bias")
        stops = frozenset(self.token_ids(params.stop_token_ids or (), "stop_token_ids"))
        return Sampling(
            max_tokens=self.context if params.max_tokens is None else params.max_tokens,
            min_tokens=params.min_tokens,
            stop_token_ids=stops if params.ignore_eos else stops | self._eos_ids,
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


def check_small_files(checkpoint: Checkpoint) -> None:
    """Refuse sampling defaults or a chat template that cannot be read. It needs no weights."""
    _defaults(checkpoint.read_json("generation_config.json"))
    if not checkpoint.config.skip_tokenizer_init:
        load_chat_template(checkpoint, {}, checkpoint.config.chat_template)


def _defaults(generation: Mapping[str, Any]) -> dict[str, Any]:
    given = {name: generation[name] for name in _NEUTRAL if generation.get(name) is not None}
    if generation.get("do_sample") is False:
        given["temperature"] = 0.0
    try:
        SamplingParams(**given)
    except RequestError as error:
        raise EngineError(f"In the model's generation_config.json, {error} Mend it.") from error
    return _NEUTRAL | given


def _eos_ids(
    generation: Mapping[str, Any], checkpoint: Checkpoint, tokenizer: ModelTokenizer | None
) -> frozenset[int]:
    if (listed := generation.get("eos_token_id")) is None:
        listed = checkpoint.hf_config.get("eos_token_id")
    ids = list(listed) if isinstance(listed, list) else [listed]
    if tokenizer is not None:
        ids.append(tokenizer.eos_id)
    return frozenset(i for i in ids if isinstance(i, int) and 0 <= i < checkpoint.vocab_size)
