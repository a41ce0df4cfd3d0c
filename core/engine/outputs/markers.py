"""Finding patterns in text that arrives in pieces.

A reader is a generator that yields when it needs more text. Nothing is decided while more text
could change it, so the result does not depend on where the text is cut.
"""

import re
from collections.abc import Callable, Collection, Generator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import TypeVar

from engine.grammar.patterns import ID, KEY, NAME, NUMBER, SLOT, atoms

T = TypeVar("T")
Reading = Generator[None, None, T]
Emit = Callable[[str], object]

_SLOTS = {NAME: "[A-Za-z0-9_.:/-]{1,128}", ID: "[A-Za-z0-9_.:-]{1,128}", NUMBER: "[0-9]{1,9}"}
_SPACE = r"\s*+"
_NOT_SPACE = re.compile(r"\S|\Z")


@dataclass(frozen=True, eq=False)
class Marker:
    whole: re.Pattern[str]
    begun: re.Pattern[str]
    """Matches if the text ends inside the marker, or just after it."""
    first: str


@lru_cache(maxsize=1024)
def marker(pattern: str, *, lead: str = "", at_end: bool = False) -> Marker:
    """Spacing within the pattern is free, and `lead` is exact. The first name or key is a group."""
    parts, units, groups = atoms(pattern.strip()), list(map(re.escape, lead)), set()
    for before, atom, after in zip(["", *parts], parts, [*parts[1:], " "], strict=False):
        if atom.isspace():
            continue
        joined = SLOT.match(before) or SLOT.match(atom) or atom[0].isalnum()
        if before.isspace() or (before and not joined):
            units.append(_SPACE)
        if atom == KEY:
            others = "" if before else r"\s\"'()\[\]{},"
            slot = rf"[^\n{re.escape(after[0])}{others}]{{1,256}}+"
        elif not (slot := _SLOTS.get(atom, "")):
            units += map(re.escape, atom)
            continue
        named = atom in (NAME, KEY) and atom not in groups
        units.append(f"(?P<{atom[1:-1]}>{slot})" if named else slot)
        groups.add(atom)
    units += [_SPACE, r"\Z"] if at_end else []
    begun = "".join(rf"(?:{unit}|\Z)" for unit in units) + r"\Z"
    return Marker(re.compile("".join(units)), re.compile(begun), (lead + pattern.strip())[:1])


Found = tuple[Marker, re.Match[str]]


class Cursor:
    """A place in the text. A marker with a name matches only if that is one of `names`."""

    def __init__(self, names: Collection[str]) -> None:
        self._names = names
        self._text = ""
        self._at = 0
        self._last = False

    def add(self, text: str, last: bool) -> None:
        self._text, self._at, self._last = self._text[self._at :] + text, 0, last

    @property
    def held(self) -> int:
        """How many characters are still to be read."""
        return len(self._text) - self._at

    def back(self) -> None:
        """Gives back the last character of the marker that has just been taken."""
        self._at -= 1

    def take(self, markers: Sequence[Marker]) -> Reading[Found | None]:
        """The first of these that comes next, after any whitespace."""
        while (found := self._match(markers, self._after_space())) == "undecided":
            yield
        if isinstance(found, tuple):
            self._at = found[1].end()
            return found
        return None

    def skip(self, text: str) -> Reading[None]:
        while not self._last and text.startswith(self._text[self._at :]):
            yield
        self._at += len(text) * self._text.startswith(text, self._at)

    def skip_space(self) -> Reading[None]:
        self._at = self._after_space()
        while self._at == len(self._text) and not self._last:
            yield
            self._at = self._after_space()

    def ends_within(self, marker: Marker) -> bool:
        """Whether all that is left is the start of this marker. If so, it is taken."""
        ends = self._last and marker.begun.match(self._text, self._after_space()) is not None
        self._at = len(self._text) if ends else self._at
        return ends

    def until(
        self, markers: Sequence[Marker], emit: Emit, *, trim: bool = True
    ) -> Reading[Marker | None]:
        """Emits the text before the first marker, which is left to be taken, less the whitespace
        before it if `trim`."""
        firsts = re.compile("|".join({re.escape(each.first) for each in markers}) or "(?!)")
        while True:
            end, found = len(self._text), None
            for start in firsts.finditer(self._text, self._at):
                if found := self._match(markers, start.start()):
                    end = start.start()
                    break
            text = self._text[self._at : end]
            if trim and markers and (found or not self._last):
                text = text.rstrip()
            emit(text)
            self._at += len(text)
            if isinstance(found, tuple):
                return found[0]
            if self._last:
                return None
            yield

    def value(self, quotes: Sequence[str], emit: Emit) -> Reading[bool]:
        """Emits a literal, up to its closing bracket or the sign after it. Says if it is whole."""
        signs = re.compile("|".join([*map(re.escape, quotes), r"[\\{}\[\](),]"]))
        unfinished = [quote[:size] for quote in quotes for size in range(1, len(quote))]
        depth, inside, escaped = 0, "", -1
        while True:
            text, start = self._text, self._at
            held = [len(each) for each in unfinished if text.endswith(each, start)]
            end = len(text) - (0 if self._last else max(held, default=0))
            for match in signs.finditer(text, start, end):
                sign = match[0]
                if match.start() == escaped:
                    continue
                if inside:
                    escaped = match.end() if sign == "\\" and len(inside) == 1 else -1
                    inside = "" if sign == inside else inside
                elif sign in quotes:
                    inside = sign
                elif sign in "{[(":
                    depth += 1
                elif sign in "}])" or (sign == "," and not depth):
                    depth -= 1
                    if depth <= 0:
                        self._at = match.start() if depth else match.end()
                        emit(text[start : self._at])
                        return True
            emit(text[start:end])
            self._at, escaped = end, 0 if escaped == end else -1
            if self._last:
                return False
            yield

    def _after_space(self) -> int:
        found = _NOT_SPACE.search(self._text, self._at)
        assert found
        return found.start()

    def _match(self, markers: Sequence[Marker], at: int) -> Found | str | None:
        for each in markers:
            if not self._last and each.begun.match(self._text, at):
                return "undecided"
            match = each.whole.match(self._text, at)
            if match and ("name" not in each.whole.groupindex or match["name"] in self._names):
                return each, match
        return None
