"""The tokens that a grammar allows at each step, as llguidance finds them."""

from __future__ import annotations

import hashlib
import threading
import time
from collections.abc import Callable, Collection, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property, partial
from typing import TYPE_CHECKING

import numpy as np

from engine.grammar.compose import compiling_grammar, looser_forms
from engine.grammar.forms import ComposedForm, LenientJson
from engine.grammar.lark import lark_grammar, refusal
from engine.inputs.errors import RequestError
from engine.inputs.params import StructuredOutputsParams
from engine.inputs.tokenizer import ModelTokenizer
from engine.plugin import EngineError

if TYPE_CHECKING:
    from llguidance import LLMatcher, LLTokenizer

MAX_MASK_SECONDS = 0.25

_QUICK_CHARS = 8192
_PATIENCE_SECONDS = 0.005  # A step waits this long for masks, then goes on without their sequences.
_CACHED_GRAMMARS = 32
# Of llguidance's parser, which does about 20 million a second. An optional property is four a row.
_ROW_ITEMS, _QUICK_MASK_ITEMS, _MASK_ITEMS = 100_000, 200_000, 5_000_000


class _MaskMaker:
    """Makes the masks of one request's choices. llguidance cannot be interrupted, and its limits
    miss some slow cases, so a mask that may be slow is made on a thread of the request's own."""

    def __init__(self, quick: bool, looser: Iterator[Grammar], uncache: Callable[[], None]) -> None:
        self.quick = quick
        self._uncache = uncache
        self._looser = looser
        self.thread = ThreadPoolExecutor(1, "mask")  # It starts on first use, and ends with this.
        self._too_slow = False

    def make(self, matcher: LLMatcher) -> np.ndarray:
        if not self._too_slow:
            began = time.thread_time()
            bits = matcher.compute_bitmask()
            spent = time.thread_time() - began
            self.quick &= spent < _PATIENCE_SECONDS
            self._too_slow = spent > MAX_MASK_SECONDS
        if self._too_slow:
            raise refusal(f"it takes more than {MAX_MASK_SECONDS} s to find the next tokens")
        if matcher.is_error():
            self._uncache()  # Even a deep copy shares its lexer, and a lexer's error is for good.
            raise refusal(matcher.get_error())
        return np.frombuffer(bits, np.int32)

    @cached_property
    def fallback(self) -> Grammar | None:
        """The start of the grammar to go on with if a mask of this one cannot be made."""
        if grammar := next(self._looser, None):
            grammar._maker.thread, grammar._maker._looser = self.thread, self._looser
        return grammar


class Grammar:
    """One sequence's place in a grammar: the scheduler's `Constraint`."""

    def __init__(self, matcher: LLMatcher, mask: np.ndarray, maker: _MaskMaker) -> None:
        self._matcher = matcher
        self.mask = mask
        self._maker = maker
        self._tokens: list[int] = []
        self._coming: Future[np.ndarray] | None = None
        self._due = 0.0

    def copy(self, maker: _MaskMaker | None = None) -> Grammar:
        copy = Grammar(self._matcher.deep_copy(), self.mask, maker or self._maker)
        copy._tokens += self._tokens
        return copy

    def advance(self, token: int) -> bool:
        matcher, maker = self._matcher, self._maker
        matcher.consume_token(token)
        self._tokens.append(token)
        if matcher.is_stopped() and not matcher.is_error():
            return True
        if maker.quick:
            with suppress(RequestError):  # It comes again on the thread, which may compile.
                self.mask = maker.make(matcher)
                return False
        try:
            self._coming = maker.thread.submit(self._next_mask)
        except RuntimeError as error:
            raise EngineError(f"No thread can be started for the grammar ({error}).") from error
        self._due = time.monotonic() + _PATIENCE_SECONDS
        return False

    def _next_mask(self) -> np.ndarray:
        """Some patterns compile, and prove too hard only once a text is part of the way in."""
        try:
            return self._maker.make(self._matcher)
        except RequestError:
            if (fallback := self._maker.fallback) is None:
                raise
        self._matcher, self._maker = fallback._matcher.deep_copy(), fallback._maker
        self._matcher.consume_tokens(self._tokens)
        return self._next_mask()

    def ready(self) -> bool:
        if self._coming is not None:
            with suppress(TimeoutError):
                self.mask = self._coming.result(self._due - time.monotonic())
                self._coming = None
        return self._coming is None


class GrammarCompiler:
    """Safe to use from several threads. llguidance is loaded by the first grammar."""

    def __init__(
        self, tokenizer: ModelTokenizer, vocab_size: int, eos_ids: Collection[int]
    ) -> None:
        self._source = _VocabularySource(tokenizer, vocab_size, eos_ids)
        self._compiled: dict[bytes, tuple[Grammar, bool]] = {}  # The least recently used first.
        self._cache_lock = threading.Lock()
        self._lock = threading.Lock()
        self._vocabulary: LLTokenizer | None = None

    def compile(self, form: StructuredOutputsParams) -> Grammar:
        if not self._source.eos_ids:
            raise RequestError(
                "Structured output needs a model that has an EOS token.", "structured_outputs"
            )
        text = repr(form) if isinstance(form, ComposedForm | LenientJson) else lark_grammar(form)
        key = hashlib.sha256(text.encode()).digest()
        grammar, quick = found = self._compiled.get(key) or self._compile(form)
        with self._cache_lock:
            self._compiled.pop(key, None)
            self._compiled[key] = found
            if len(self._compiled) > _CACHED_GRAMMARS:
                del self._compiled[next(iter(self._compiled))]
        looser = map(self.compile, looser_forms(form))
        return grammar.copy(_MaskMaker(quick, looser, partial(self._uncache, key)))

    def _uncache(self, key: bytes) -> None:
        with self._cache_lock:
            self._compiled.pop(key, None)

    def _compile(self, form: StructuredOutputsParams) -> tuple[Grammar, bool]:
        """The grammar at its start, and whether its masks are sure to be quick."""
        from llguidance import LLMatcher, LLParserLimits

        definition = compiling_grammar(form)
        # llguidance's limits do bound the masks of a short schema that has no regex of the user's.
        plain = form.regex is None and form.grammar is None
        quick = plain and '"pattern' not in definition and len(definition) <= _QUICK_CHARS
        limits = LLParserLimits(
            max_items_in_row=_ROW_ITEMS,
            step_max_items=_QUICK_MASK_ITEMS if quick else _MASK_ITEMS,
            verbose_errors=False,
        )
        matcher = LLMatcher(self._load_vocabulary(), definition, log_level=0, limits=limits)
        maker = _MaskMaker(quick=False, looser=iter(()), uncache=lambda: None)
        return Grammar(matcher, maker.make(matcher), maker), quick

    def _load_vocabulary(self) -> LLTokenizer:
        from llguidance import LLTokenizer, TokenizerWrapper

        with self._lock:
            if self._vocabulary is None:
                # Each of these two calls holds the GIL, for half as long as one would.
                source = TokenizerWrapper(self._source)
                plain = LLTokenizer(source, eos_token=self._source.eos_ids, slices=[])
                self._vocabulary = plain.with_slices(plain.general_slices())
            return self._vocabulary


class _VocabularySource:
    """A tokenizer in the form that llguidance reads, so that both spell every token alike."""

    def __init__(self, tokenizer: ModelTokenizer, size: int, eos_ids: Collection[int]) -> None:
        self._tokenizer = tokenizer
        self._size = size
        self.eos_ids = sorted(eos_ids)
        self.eos_token_id = min(eos_ids, default=None)
        self.bos_token_id = None
        self.special_token_ids = sorted(t for t in {*tokenizer.special_ids, *eos_ids} if t < size)

    @cached_property
    def tokens(self) -> list[bytes]:
        return [self._tokenizer.token_bytes(token) for token in range(self._size)]

    def __call__(self, text: str) -> list[int]:
        """Tokens that spell exactly this text, which the grammar forces: the usual ones, unless
        the tokenizer normalises the text or finds a special token in it."""
        tokenizer, wanted = self._tokenizer, text.encode()
        for lead in ("", "\n"):  # SentencePiece puts a space before whatever comes first.
            ids = tokenizer.encode(lead + text, add_special_tokens=False)
            pieces = [tokenizer.token_bytes(token) for token in ids]
            start, excess = 0, sum(map(len, pieces)) - len(wanted)
            while excess > 0:
                start, excess = start + 1, excess - len(pieces[start])
            if b"".join(pieces[start:]) == wanted and tokenizer.special_ids.isdisjoint(ids[start:]):
                return ids[start:]
        return [self._single_bytes[byte] for byte in wanted if byte in self._single_bytes]

    @cached_property
    def _single_bytes(self) -> dict[int, int]:
        return {spelt[0]: token for token, spelt in enumerate(self.tokens) if len(spelt) == 1}
