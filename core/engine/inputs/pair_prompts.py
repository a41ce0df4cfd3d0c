"""The prompt in which a decoder that ranks is shown a query and a document."""

from __future__ import annotations

import re
from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

from engine.inputs.chat_template import ChatTemplate
from engine.inputs.control_tokens import Quoter, control_tokens, with_quotes_restored
from engine.inputs.errors import RequestError, check_unicode
from engine.inputs.pooling_tokens import shares
from engine.inputs.tokenizer import ModelTokenizer, unquoted
from engine.plugin import EngineError

if TYPE_CHECKING:
    from engine.models.decoder.pooling import Pooling

Render = Callable[[str, str, str], str]
"""Takes a query, a document and an instruction, which may be empty."""

_PLACE = re.compile(r"\{(query|document|instruction)\}")
_USUAL_INSTRUCTION = "Given a web search query, retrieve relevant passages that answer the query"
_PROBES = "QUERY_MARK", "DOCUMENT_MARK", "INSTRUCTION_MARK"


def pair_prompts(
    pooling: Pooling, tokenizer: ModelTokenizer, template: ChatTemplate | None
) -> PairPrompts | None:
    """None: the two texts are joined as the tokenizer joins them."""
    judges, own = pooling.dense[0].verdict is not None, pooling.pair_prompt
    # One for chats may pass any role through, but a model that has no other was trained on that.
    named = template and re.search(r"""["']document["']""", template.source)
    if template and (named or (judges and not own)) and _shows_both(template):
        return PairPrompts(partial(_as_chat, template), tokenizer)
    if own:
        return PairPrompts(
            partial(_filled, own.replace(_USUAL_INSTRUCTION, "{instruction}")), tokenizer
        )
    if judges:
        raise EngineError(
            "The reranker's chat template has no place for messages with the roles query and "
            "document. Give one that has with --chat-template."
        )
    return None


class PairPrompts:
    """It may be used from any thread."""

    def __init__(self, render: Render, tokenizer: ModelTokenizer) -> None:
        self._render, self._tokenizer = render, tokenizer
        sample = render(*_PROBES)
        self.takes_instruction = _PROBES[2] in sample
        controls = control_tokens(tokenizer, sample)
        self._quoted = Quoter(tokenizer, controls)
        opening = re.split("|".join(_PROBES), sample)[0].rstrip()
        self._opening = opening if any(text in opening for text in controls.values()) else None

    def tokens(
        self, pair: tuple[str, str], instruction: str, limit: int, truncate: bool
    ) -> list[int]:
        """Only the two texts are ever cut. Without `truncate`, it may be longer than `limit`."""
        tokenizer = self._tokenizer
        check_unicode(instruction, "instruction")
        for text in pair:
            check_unicode(text, "prompt")
        texts = [tokenizer.clip(text, limit) for text in pair]
        instruction = tokenizer.clip(instruction, limit)
        if self._opening and pair[0].startswith(self._opening):  # The client wrote the prompt.
            return tokenizer.encode("".join(texts), add_special_tokens=False)

        def encode(query: str, document: str) -> list[int]:
            text = self._render(*self._quoted([query, document, instruction]))
            return tokenizer.encode(with_quotes_restored(text), add_special_tokens=False)

        ids = encode(*texts)
        if not truncate or len(ids) <= limit:
            return ids
        texts, added = self._quoted(texts), len(encode("", ""))
        lengths = [len(tokenizer.encode(text, add_special_tokens=False)) for text in texts]
        while True:  # A text that is cut may not merge with what follows it as it did.
            kept = zip(texts, shares(lengths, limit, added), strict=True)
            ids = encode(*(unquoted(tokenizer.start_of(text, n)) if n else "" for text, n in kept))
            if len(ids) <= limit:
                return ids
            added += len(ids) - limit


def _filled(prompt: str, query: str, document: str, instruction: str) -> str:
    texts = {"query": query, "document": document, "instruction": instruction or _USUAL_INSTRUCTION}
    return _PLACE.sub(lambda place: texts[place[1]], prompt)


def _as_chat(template: ChatTemplate, query: str, document: str, instruction: str) -> str:
    """As sentence-transformers gives them to it."""
    turns = [("system", instruction)] * bool(instruction) + [
        ("query", query),
        ("document", document),
    ]
    chat = [{"role": role, "content": text} for role, text in turns]
    return template.render(chat, add_generation_prompt=False)


def _shows_both(template: ChatTemplate) -> bool:
    try:
        sample = _as_chat(template, *_PROBES)
    except RequestError:
        return False
    return _PROBES[0] in sample and _PROBES[1] in sample
