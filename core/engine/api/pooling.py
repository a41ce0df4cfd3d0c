"""From the inputs of `embed`, `classify` and `score` to requests, and from those to outputs."""

from collections.abc import Callable, Iterable, Mapping
from collections.abc import Sequence as SequenceOf
from dataclasses import dataclass, replace
from typing import Any, Generic, TypeVar

import numpy as np
from numpy import ndarray

from engine.api.processor import InputProcessor
from engine.inputs.errors import PromptTooLongError, RequestError, check_unicode, needs_tokenizer
from engine.inputs.params import PoolingParams, RequestOutputKind, SamplingParams
from engine.inputs.pooling_tokens import Text, Tokens, tokenize_texts
from engine.inputs.prompts import as_batch, cache_salt, prompt_parts
from engine.models.decoder.pooling import PoolingSpec, Squash
from engine.outputs.request import Choice, Request
from engine.outputs.results import (
    ClassificationOutput,
    EmbeddingOutput,
    PoolingRequestOutput,
    ScoringOutput,
)
from engine.scheduler import Sampling, Sequence

T = TypeVar("T")


@dataclass(frozen=True)
class PoolingCall(Generic[T]):
    requests: list[Request]
    outputs: Callable[[], list[PoolingRequestOutput[T]]]
    """For when all of them have finished."""


class PoolingProcessor:
    """Each method checks all of its inputs, and may run on any thread."""

    def __init__(
        self,
        processor: InputProcessor,
        task: str,
        params: PoolingParams | None,
        truncate: int | None,
    ) -> None:
        instructed = task == "score" and processor.pairs and processor.pairs.takes_instruction
        if task == "score" and processor.spec.task != "generate":
            task = processor.spec.task
        processor.require(task)
        assert isinstance(processor.spec, PoolingSpec)
        if not isinstance(params, PoolingParams | None):
            raise RequestError("`pooling_params` must be a PoolingParams.", "pooling_params")
        params = params or PoolingParams()
        if truncate is not None:
            params = replace(params, truncate_prompt_tokens=truncate)
        self._processor = processor
        self._spec, self._pooling = processor.spec, processor.spec.pooling
        self._params = params
        if (params.dimensions or 0) > (self._spec.size if task == "embed" else 0):
            most = f"at most {self._spec.size:,}" if task == "embed" else "left out"
            raise RequestError(f"`dimensions` must be {most} for this model.", "dimensions")
        if (params.truncate_prompt_tokens or 0) > processor.context:
            raise RequestError(
                f"`truncate_prompt_tokens` must be at most {processor.context:,}, or -1 for that.",
                "truncate_prompt_tokens",
            )
        if params.instruction and not instructed:
            raise RequestError(
                "The model has no place for an `instruction`. Put it in the text, or use "
                "`prompt_name`.",
                "instruction",
            )
        if params.prompt_name not in (None, *self._pooling.prompts):
            known = f"Use {' or '.join(map(ascii, self._pooling.prompts))}"
            raise RequestError(
                f"The model has no prompt named {params.prompt_name!a:.80}. "
                f"{known if self._pooling.prompts else 'Leave `prompt_name` out'}.",
                "prompt_name",
            )

    def embed(self, prompts: object) -> PoolingCall[EmbeddingOutput]:
        requests = self._requests(_parts(prompts), self._prefix())
        return self._call(requests, lambda x: EmbeddingOutput(embedding=x))

    def classify(self, prompts: object) -> PoolingCall[ClassificationOutput]:
        requests = self._requests(_parts(prompts), self._prefix())
        return self._call(requests, lambda x: ClassificationOutput(probs=x))

    def score(self, questions: object, answers: object) -> PoolingCall[ScoringOutput]:
        """A cross-encoder reads each pair. With an embedder, a score is a cosine."""
        queries, documents = _texts(questions), _texts(answers)
        if len(queries) not in (1, len(documents)):
            raise RequestError(
                f"There are {len(queries)} queries and {len(documents)} documents. Give one query "
                "for all, or one for each.",
                "prompt",
            )
        if len(labels := self._pooling.labels) > 1:
            raise RequestError(
                f"The model has {len(labels)} classes, so it gives no single score. Use "
                "`classify`, or /classify.",
                "model",
            )
        times = len(documents) if len(queries) == 1 else 1
        if labels:
            pairs: list[dict[str, Any]]
            pairs = [{"prompt": pair} for pair in zip(queries * times, documents, strict=True)]
            prefix = self._prefix()
            if prompts := self._processor.pairs:
                instruction, cut = self._params.instruction or prefix, self._cut()
                each = (prompts.tokens(pair["prompt"], instruction, *cut) for pair in pairs)
                pairs, prefix = [{"prompt_token_ids": ids} for ids in each], ""
            requests = self._requests(pairs, prefix)
            return self._call(requests, lambda x: ScoringOutput(score=x[0]))
        left = self._requests(_parts(queries), self._prefix("query"), "Query")
        right = self._requests(_parts(documents), self._prefix("document", "passage", "corpus"))

        def outputs() -> list[PoolingRequestOutput[ScoringOutput]]:
            if not right:
                return []
            a, b = (_squashed(self._vectors(side), "normalize") for side in (left, right))
            rows = zip(left * times, right, (a * b).sum(axis=1).tolist(), strict=True)
            return [_output(ScoringOutput(score=x), query, text) for query, text, x in rows]

        return PoolingCall(left + right, outputs)

    def _call(self, requests: list[Request], make: Callable[[list[float]], T]) -> PoolingCall[T]:
        def outputs() -> list[PoolingRequestOutput[T]]:
            vectors = self._vectors(requests).tolist() if requests else []
            return [_output(make(x), each) for each, x in zip(requests, vectors, strict=True)]

        return PoolingCall(requests, outputs)

    def _vectors(self, requests: list[Request]) -> ndarray:
        vectors = np.array([request.choices[0].seq.pooled for request in requests])
        vectors = vectors[:, : self._params.dimensions or self._pooling.dimensions]
        return _squashed(vectors, self._pooling.squash if self._params.use_activation else None)

    def _prefix(self, *names: str) -> str:
        """The model's prompt: the one asked for, else the first of these, else its default."""
        prompts, asked = self._pooling.prompts, self._params.prompt_name
        found = (prompts[name] for name in (asked, *names) if name in prompts)
        return next(found, self._pooling.default_prompt)

    def _requests(
        self, inputs: SequenceOf[Mapping[str, Any]], prefix: str, noun: str = "Input"
    ) -> list[Request]:
        processor, pooling = self._processor, self._pooling
        params, sampling = SamplingParams(output_kind=RequestOutputKind.FINAL_ONLY), Sampling()
        unpooled = 0 if pooling.include_prompt or not prefix else self._prefix_length(prefix)
        requests = []
        for index, (ids, types) in enumerate(self._tokenize(inputs, prefix)):
            left_out = 0 if "prompt_token_ids" in inputs[index] else unpooled
            if not left_out < len(ids) <= processor.context:
                raise self._unfit(f"{noun} {index}", len(ids) - left_out)
            while ids[-1] == pooling.padding and len(ids) > 1:
                ids.pop()
            extras: dict[str, Any] = {"token_types": np.array(types, np.int32)} if types else {}
            if left_out:
                extras["unpooled"] = (np.arange(len(ids)) < left_out).astype(np.int32)
            salt = cache_salt({"cache_salt": self._params.cache_salt or "", **inputs[index]})
            seq = Sequence(ids, sampling, cache_salt=salt, token_inputs=extras, pooling=True)
            choices = [Choice(seq, params, None)]
            requests.append(Request(processor.new_id(), None, ids, params, None, choices))
        return requests

    def _cut(self) -> tuple[int, bool]:
        """The most tokens in an input, and whether a longer one is cut."""
        cut = self._params.truncate_prompt_tokens
        return self._processor.context if cut in (None, -1) else int(cut or 0), bool(cut)

    def _tokenize(self, inputs: SequenceOf[Mapping[str, Any]], prefix: str) -> list[Tokens]:
        processor, (limit, cut) = self._processor, self._cut()
        found: dict[int, Tokens] = {}
        texts: dict[bool, dict[int, Text]] = {True: {}, False: {}}  # By `add_special_tokens`.
        for index, parts in enumerate(inputs):
            if "multi_modal_data" in parts:
                raise RequestError("The model reads text only. Leave the images out.", "prompt")
            if (ids := parts.get("prompt_token_ids")) is not None:
                ids = list(ids)[:limit] if cut else ids
                found[index] = Tokens(processor.token_ids(ids, "prompt"), None)
            else:
                special = parts.get("add_special_tokens", True)
                texts[special][index] = self._text(parts["prompt"], prefix)
        for special, batch in texts.items():
            if not batch:
                continue
            if processor.tokenizer is None:
                raise needs_tokenizer("prompt")
            tokens = tokenize_texts(processor.tokenizer, batch.values(), special, limit, cut)
            found.update(zip(batch, tokens, strict=True))
        typed = getattr(self._spec.body, "token_types", 0) > 1
        return [found[i] if typed else Tokens(found[i].ids, None) for i in range(len(inputs))]

    def _text(self, text: Text, prefix: str) -> Text:
        if isinstance(text, tuple):
            return str(self._text(text[0], prefix)), str(self._text(text[1], ""))
        check_unicode(text, "prompt")
        return (prefix + text).lower() if self._pooling.lower_case else prefix + text

    def _prefix_length(self, prefix: str) -> int:
        if (tokenizer := self._processor.tokenizer) is None:
            return 0
        ids = tokenizer.encode(str(self._text(prefix, "")))
        return len(ids) - bool(ids and ids[-1] in tokenizer.special_ids)

    def _unfit(self, which: str, count: int) -> RequestError:
        if count <= 0:
            return RequestError(f"{which} is empty. Give at least one token.", "prompt")
        return PromptTooLongError(
            f"{which} is longer than the model's context length of "  # LiteLLM knows these words.
            f"{self._processor.context:,} tokens. Shorten it, or set `truncate_prompt_tokens` "
            "to -1.",
            "prompt",
        )


def _parts(prompts: object) -> list[dict[str, Any]]:
    return list(map(prompt_parts, as_batch(prompts)))


def _texts(data: object) -> list[str]:
    several = isinstance(data, Iterable) and not isinstance(data, str | Mapping)
    texts: list[Any] = list(data) if several else [data]  # type: ignore[call-overload]
    if not all(isinstance(text, str) for text in texts):
        raise RequestError("Queries and documents must be strings.", "prompt")
    return texts


def _output(value: T, *requests: Request) -> PoolingRequestOutput[T]:
    return PoolingRequestOutput(
        request_id=requests[-1].request_id,
        outputs=value,
        prompt_token_ids=[token for request in requests for token in request.prompt_token_ids],
        num_cached_tokens=sum(request.choices[0].seq.cached_tokens or 0 for request in requests),
        finished=True,
    )


def _squashed(x: ndarray, kind: Squash | None) -> ndarray:
    if kind == "normalize":
        x = x / np.linalg.norm(x, axis=1, keepdims=True).clip(min=1e-12)
    elif kind == "sigmoid":
        x = np.exp(-np.logaddexp(0, -x))
    elif kind == "softmax":
        x = np.exp(x - np.logaddexp.reduce(x, axis=1, keepdims=True))
    return x
