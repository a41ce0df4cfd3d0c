"""Keeping what a client wrote from becoming the tokens that give a chat its structure."""

import re
from bisect import bisect_right
from collections.abc import Collection, Iterable, Mapping, Sequence
from itertools import groupby
from typing import Any

from engine.inputs.tokenizer import QUOTE, ModelTokenizer

# Other added tokens are words, runs of spaces or HTML's tags: the model's own way to spell text.
_MARKUP = re.compile(r"[<\[].*([|\uff5c_]|think).*[>\]]", re.IGNORECASE)
_WORD_AND_SIGN = re.compile(r"(?=.*\w).*[^\w\s]", re.DOTALL)
_REASONING = re.compile("think|thought|reason", re.IGNORECASE)
_RESULT = re.compile("tool.?(response|result|output)", re.IGNORECASE)
_ESCAPED_QUOTE = re.compile(r"\\ufdd0\\+ufdd1")
_WINDOW, _OVERLAP = 1 << 16, 1 << 10  # Characters.


def control_tokens(tokenizer: ModelTokenizer, template: str) -> dict[int, str]:
    """The special tokens, and the other added tokens that are markup or that the template has."""
    return {
        id: text
        for id, text in tokenizer.added_tokens.items()
        if id in tokenizer.special_ids
        or _MARKUP.fullmatch(text)
        or (_WORD_AND_SIGN.match(text) and text in template)
    }


def not_for_replies(
    tokenizer: ModelTokenizer, controls: Mapping[int, str], between_turns: Collection[int]
) -> dict[int, str]:
    """The controls less those that a model writes inside its turn, such as `</think>`."""
    return {
        id: text
        for id, text in controls.items()
        if (id in tokenizer.special_ids or id in between_turns or _RESULT.search(text))
        and not _REASONING.search(text)
    }


class Quoter:
    """Marks some tokens wherever a text has them, so that `encode` takes them as plain text."""

    def __init__(
        self, tokenizer: ModelTokenizer, tokens: Mapping[int, str], removed: Sequence[str] = ()
    ) -> None:
        """`removed` is what the template may cut out of a text."""
        self._tokenizer = tokenizer
        self._removed = removed
        self._normalized = tokenizer.normalized_ids.intersection(tokens)
        self._normal_texts = [tokenizer.normalize(tokens[id]) for id in self._normalized]
        self._texts = sorted(text for text in tokens.values() if len(text) > 1)
        self._longest = max(map(len, self._texts), default=0)
        rests = _by_first(self._texts)
        starts = (f"{re.escape(first)}(?={_any_of(rest)})" for first, rest in rests.items())
        self._start = re.compile("|".join(starts) or "(?!)")
        self._signs = [first for first in rests if not first.isalnum()]
        self._sign = re.compile("|".join(map(re.escape, self._signs)) or "(?!)")

    def __call__(self, value: Any) -> Any:
        """A copy in which every string is quoted."""
        if isinstance(value, str):
            return self._quote(value)
        if isinstance(value, Mapping):
            return {self(key): self(item) for key, item in value.items()}
        return [self(item) for item in value] if isinstance(value, list | tuple) else value

    def _quote(self, text: str) -> str:
        text = self._start.sub(rf"\g<0>{QUOTE}", text)
        if self._sign.search(text) and self._spliced(text):
            for sign in self._signs:
                text = text.replace(sign, sign + QUOTE)
        # Text that looks like an escaped mark must not be taken for one.
        text = self._quote_end(text).replace(r"\ufdd1", rf"\u{QUOTE}fdd1")
        return self._quote_normalized(text) if self._normalizes_to_a_token(text) else text

    def _spliced(self, text: str) -> bool:
        """Whether the template could join two halves of a token by cutting what is between."""
        rest = text
        for cut in self._removed:
            if cut in text or cut in rest:
                rest = rest.replace(cut, "")
                if self._start.search(rest) or self._start.search(text.replace(cut, "")):
                    return True
        return False

    def _quote_end(self, text: str) -> str:
        """The next text in the prompt could complete a token that this one ends by beginning."""
        end = len(text.rstrip())
        for sign in self._sign.finditer(text, max(0, end - self._longest), end):
            tail = text[sign.start() : end]
            after = bisect_right(self._texts, tail)
            if after < len(self._texts) and self._texts[after].startswith(tail):
                return text[: sign.end()] + QUOTE + text[sign.end() :]
        return text

    def _normalizes_to_a_token(self, text: str) -> bool:
        """Far cheaper than tokenising a text that may yet be refused for its length."""
        starts = range(0, len(text), _WINDOW) if self._normalized else ()
        windows = (self._tokenizer.normalize(text[at : at + _WINDOW + _OVERLAP]) for at in starts)
        return any(token in window for window in windows for token in self._normal_texts)

    def _quote_normalized(self, text: str) -> str:
        # A token's span may take in the spaces before it.
        cuts = [
            end - len(text[start:end].lstrip()) + 1
            for id, (start, end) in self._tokenizer.spans(text)
            if id in self._normalized
        ]
        return QUOTE.join(text[a:b] for a, b in zip([0, *cuts], [*cuts, len(text)], strict=True))


def with_quotes_restored(text: str) -> str:
    """A template that prints a mapping, or writes JSON in ASCII, escapes the marks."""
    first, *rest = _ESCAPED_QUOTE.split(text)
    if not rest:
        return text
    return QUOTE.join([part.rstrip("\\") for part in (first, *rest[:-1])] + rest[-1:])


def _by_first(texts: Iterable[str]) -> dict[str, list[str]]:
    return {first: [text[1:] for text in run] for first, run in groupby(texts, lambda t: t[:1])}


def _any_of(texts: list[str]) -> str:
    """A pattern for a start that is one of these sorted texts. As a tree, it is quick to fail."""
    if len(texts) == 1 or not texts[0]:
        return re.escape(texts[0])
    branches = [re.escape(first) + _any_of(rest) for first, rest in _by_first(texts).items()]
    return branches[0] if len(branches) == 1 else f"(?:{'|'.join(branches)})"
