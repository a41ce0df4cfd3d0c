"""What limits a request's tokens: a grammar, with `allowed_token_ids` and `bad_words` over it."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple
from weakref import WeakValueDictionary

import numpy as np

from engine.grammar.masks import Grammar, GrammarCompiler
from engine.inputs.errors import RequestError, needs_tokenizer
from engine.inputs.params import SamplingParams, StructuredOutputsParams
from engine.inputs.tokenizer import ModelTokenizer, eos_ids
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.registry import model_spec


class ConstraintSpec(NamedTuple):
    form: StructuredOutputsParams | None
    allowed_token_ids: Sequence[int] | None
    bad_words: Sequence[str] | None

    @classmethod
    def of(cls, params: SamplingParams) -> "ConstraintSpec | None":
        spec = cls(params.structured_outputs, params.allowed_token_ids, params.bad_words)
        return spec if any(spec) else None


@dataclass(eq=False)
class _Start:
    """The first tokens of some bad words."""

    longer: dict[int, "_Start"] = field(default_factory=dict)
    endings: list[int] = field(default_factory=list)  # The tokens that would complete one.


class TokenFilter:
    """One sequence's `Constraint`."""

    def __init__(self, base: np.ndarray, words: _Start, grammar: Grammar | None, param: str):
        """`base` has the tokens that are ever allowed. An error blames `param`."""
        self._base, self._words, self._grammar, self._param = base, words, grammar, param
        self._begun: list[_Start] = []  # Those that the reply ends with.
        self._stale = False
        self.mask = self._make()

    def copy(self) -> "TokenFilter":
        """Of one that is at its start."""
        grammar = self._grammar and self._grammar.copy()
        return TokenFilter(self._base, self._words, grammar, self._param)

    def advance(self, token: int) -> bool:
        starts = (self._words, *self._begun)
        self._begun = [start.longer[token] for start in starts if token in start.longer]
        self._stale = True
        return self._grammar is not None and self._grammar.advance(token)

    def ready(self) -> bool:
        if self._grammar and not self._grammar.ready():
            return False
        if self._stale:
            self.mask, self._stale = self._make(), False
        return True

    def _make(self) -> np.ndarray:
        mask = self._base & self._grammar.mask[: len(self._base)] if self._grammar else self._base
        if endings := [token for start in self._begun for token in start.endings]:
            mask = mask & ~_bits(endings, len(mask))
        if not mask.any():
            form = " that the structured output allows" if self._grammar else ""
            raise RequestError(
                f"`{self._param}` rules out every token{form} at this point. Allow more.",
                self._param,
            )
        return mask


class ConstraintCompiler:
    """Makes a model's constraints, on any thread."""

    def __init__(self, checkpoint: Checkpoint, tokenizer: ModelTokenizer | None) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = size = model_spec(checkpoint).vocab_size
        self.eos_ids = eos_ids(
            checkpoint.read_json("generation_config.json"), checkpoint, tokenizer
        )
        self._grammars = GrammarCompiler(tokenizer, size, self.eos_ids) if tokenizer else None
        # The prompts of a batch share their words.
        self._trees: WeakValueDictionary[tuple[str, ...], _Start] = WeakValueDictionary()

    def compile(self, spec: ConstraintSpec) -> Grammar | TokenFilter | None:
        grammar = None
        if spec.form is not None:
            if self._grammars is None:
                raise needs_tokenizer("structured_outputs")
            grammar = self._grammars.compile(spec.form)
        if spec.allowed_token_ids is None and not spec.bad_words:
            return grammar
        return self._filter(spec.allowed_token_ids, spec.bad_words or (), grammar)

    def _filter(
        self, allowed: Sequence[int] | None, bad_words: Iterable[str], grammar: Grammar | None
    ) -> TokenFilter:
        key, size = tuple(bad_words), -(-self._vocab_size // 32)
        words = self._trees[key] = self._trees.get(key) or self._tree(key)
        base = _bits(np.arange(self._vocab_size) if allowed is None else allowed, size)
        base &= ~_bits(words.endings, size)
        param = "bad_words" if allowed is None else "allowed_token_ids"
        return TokenFilter(base, words, grammar, param)

    def _tree(self, words: tuple[str, ...]) -> _Start:
        """A word has other tokens after a space than at the start of a line."""
        root = _Start()
        if not words:
            return root
        if self._tokenizer is None:
            raise needs_tokenizer("bad_words")
        texts = sorted({lead + word.lstrip() for word in words for lead in ("", " ")})
        for encoding in self._tokenizer.encode_batch(texts, add_special_tokens=False):
            ids, start = encoding.ids, root
            if ids and ids[-1] < self._vocab_size:  # The model cannot write any other.
                for token in ids[:-1]:
                    start = start.longer.setdefault(token, _Start())
                start.endings.append(ids[-1])
        return root


def _bits(tokens: Sequence[int] | np.ndarray, size: int) -> np.ndarray:
    """A row of `TokenMasks.bits` that has these tokens."""
    flags = np.zeros(32 * size, bool)
    flags[tokens] = True
    return np.packbits(flags, bitorder="little").view(np.int32)
