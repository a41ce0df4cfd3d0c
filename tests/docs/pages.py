"""The manual, parsed: its pages, and their fenced blocks, links, headings and code spans."""

import re
import shlex
from dataclasses import dataclass
from functools import cache
from pathlib import Path

from markdown_it import MarkdownIt

ROOT = Path(__file__).parents[2]
PAGES = [
    "README.md",
    "examples/README.md",
    *sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("docs/**/*.md")),
]
EXAMPLES = sorted(str(path.relative_to(ROOT)) for path in ROOT.glob("examples/*.py"))
TUTORIAL = "docs/plugins.md"
GENERATED = "<!-- The rest of this page comes from the code"


@dataclass(frozen=True)
class Block:
    place: str  # The page and the line.
    language: str
    code: str
    file: str | None = None  # The name that the text above it ends with, before a colon.

    @property
    def runs(self):
        return not re.search(r"^(#|//) Not run in CI: \w", self.code, re.MULTILINE)

    @property
    def promised(self):
        """What its comments of the form `# ... words ...` say that it prints."""
        return re.findall(r"# \.\.\. (.+) \.\.\.$", self.code, re.MULTILINE)

    def commands(self):
        """Each shell command as text and as words. A backslash or an open quote continues it."""
        text = ""
        for line in self.code.replace("\\\n", "").splitlines(keepends=True):
            text += line
            try:
                words = shlex.split(text, comments=True)
            except ValueError:
                continue
            if words:
                yield text, words
            text = ""
        assert not text, f"{self.place}: a quote is never closed"

    def check_output(self, output):
        for words in self.promised:
            assert words.lower() in output.lower(), f"{self.place} does not print {words!r}"


@cache
def _tokens(page, generated):
    text = (ROOT / page).read_text("utf-8")
    return MarkdownIt().enable("table").parse(text if generated else text.partition(GENERATED)[0])


def _inline(page, generated):
    return [child for token in _tokens(page, generated) for child in token.children or ()]


def blocks(page):
    """The fenced blocks that people wrote. An example program is one block."""
    if page in EXAMPLES:
        return [Block(page, "python", (ROOT / page).read_text("utf-8"))]
    found, above = [], ""
    for token in _tokens(page, False):
        if token.type == "fence":
            named = re.search(r"`([\w/]+\.\w+)`:$", above)
            place = f"{page}:{token.map[0] + 1}"
            found.append(Block(place, token.info, token.content, named and named[1]))
        if token.type in ("inline", "fence"):
            above = token.content
    return found


def code_spans(page):
    return [token.content for token in _inline(page, False) if token.type == "code_inline"]


def links(page):
    targets = (token.attrs.get("href") or token.attrs.get("src") for token in _inline(page, True))
    return [target for target in targets if target]


def anchors(page):
    """The headings, as GitHub spells their anchors."""
    tokens = _tokens(page, True)
    titles = (tokens[i + 1].content for i, t in enumerate(tokens) if t.type == "heading_open")
    return {re.sub(r"[^\w\- ]", "", title.lower()).replace(" ", "-") for title in titles}
