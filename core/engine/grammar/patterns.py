"""Patterns: the markup of a reply, with slots for what varies, and how Lark spells them."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

NAME, KEY, ID, NUMBER = "«name»", "«key»", "«id»", "«n»"
SLOT = re.compile("(«(?:name|key|id|n)»)")
TAG = re.compile(r"<[^<>\s«]+>|\[/?[A-Z_]{2,}\]")

ANY_TEXT = "/(?s:.*)/"
ANY_KEY = r"/[A-Za-z0-9_.$@-]{1,64}/"

_ATOM = re.compile(rf"{SLOT.pattern}|{TAG.pattern}|\w+|.", re.DOTALL)
_OPEN_SLOTS = {ID: "/[A-Za-z0-9_-]{1,40}/", NUMBER: "/[0-9]{1,4}/", KEY: ANY_KEY}


def atoms(text: str) -> list[str]:
    """Its slots, tags, words and other characters. A pattern is cut only between these."""
    return [atom[0] for atom in _ATOM.finditer(text)]


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False)


@dataclass(frozen=True)
class Spelling:
    """`tokens` are the special tokens in the patterns. Text cannot stand for those."""

    tokens: Mapping[str, int]

    def pieces(self, pattern: str) -> list[str]:
        """Its special tokens and slots, and the texts between them."""
        tokens = map(re.escape, sorted(self.tokens, key=len, reverse=True))
        return list(filter(None, re.split(f"({'|'.join([SLOT.pattern[1:-1], *tokens])})", pattern)))

    def literal(self, pattern: str, slots: Mapping[str, str] | None = None) -> str:
        """An expression for the pattern. `slots` has expressions for its slots."""
        known, written = _OPEN_SLOTS | dict(slots or {}), []
        for piece in self.pieces(pattern):
            if piece in self.tokens:
                written.append(f"<[{self.tokens[piece]}]>")
            elif piece in known:
                written.append(known[piece])
            else:  # The lexer never backs up, so patterns that begin alike must be cut alike.
                written += map(quoted, re.findall(r"\w+|.", piece, re.DOTALL))
        return " ".join(written)

    def split(self, pattern: str, *, at_tag: bool = False) -> tuple[str, str]:
        """The start by which free text is known to have met the pattern, and the rest."""
        pattern = pattern.lstrip()
        start = self.pieces(pattern)[0].rstrip()
        if at_tag and start not in self.tokens and (tag := TAG.search(start)):
            start = start[: tag.end()]
        return start, pattern[len(start) :]

    def until(self, rule: str, text: str, start: str) -> list[str]:
        """Rules for `text` and then its first `start`, as a token or spelt out: both read alike."""
        as_token = f" | {text} <[{self.tokens[start]}]>" if start in self.tokens else ""
        return [f"{rule}_spelt[lazy]: {text} {quoted(start)}", f"{rule}: {rule}_spelt{as_token}"]
