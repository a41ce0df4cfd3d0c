"""Every fenced block of the manual, and every example, is run or is marked as not run."""

import os
import re
import sys
from pathlib import Path
from unittest.mock import patch

import pytest

from engine.models.formats.gguf_types import GGUF_TYPES
from tests.docs.pages import EXAMPLES, PAGES, TUTORIAL, Block, blocks
from tests.docs.reader import ADDRESS, Reader, Servers
from tests.support.adapters import save_adapter
from tests.support.models import MEDIUM, SMALL, SMOLVLM, is_refused, real_folder

# In an order that lets them share one server.
QUICK = ["README.md", "docs/serving.md", "docs/python.md", "docs/models.md", *EXAMPLES]
SLOW = [p for p in PAGES if p not in (*QUICK, TUTORIAL) and any(b.runs for b in blocks(p))]


@pytest.fixture(scope="module")
def servers():
    yield (servers := Servers())
    servers.close()


@pytest.fixture
def reader(servers, tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("ENGINE_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("no_proxy", "127.0.0.1", prepend=",")
    with patch.dict(GGUF_TYPES):  # A page adds one.
        yield Reader(servers, capfd, SMALL)


@pytest.mark.parametrize("page", QUICK + [pytest.param(p, marks=pytest.mark.slow) for p in SLOW])
def test_a_reader_can_follow(page, reader, tmp_path, request):
    steps = [block for block in blocks(page) if block.runs]
    code = "".join(block.code for block in steps)
    if page in SLOW:  # These depend on the very models: on their contexts, drafts and adapters.
        for name in (SMALL, MEDIUM, SMOLVLM):
            if name in code:
                real_folder(name)
    needs_it = SMALL in code or ADDRESS in code or re.search(r"engine .*\bMODEL\b", code)
    if needs_it and is_refused(SMALL):
        reader.model = str(request.getfixturevalue("chat_gpt2"))
    if page == "docs/workloads.md":  # Its reader brings adapters.
        save_adapter(SMALL, tmp_path / "sql-adapter")
        (tmp_path / "poet-adapter").symlink_to("sql-adapter")
    for block in steps:
        reader.follow(block)
    if reader.model != SMALL and any(block.promised for block in steps):
        pytest.skip(f"ran on GPT-2; what it prints needs {SMALL}, whose download the hub refuses")


@pytest.mark.parametrize(
    ("language", "code"),
    [
        ("sh", "engine backends --no-such-flag"),
        ("sh", "true\nfalse | cat"),
        ("sh", "echo Rome  # ... Paris ..."),
        ("python", "from engine import Missing"),
        ("json", '{"a": 1}\n{"a": }'),
        ("", "A block that names no language."),
    ],
)
def test_a_block_that_is_wrong_fails(reader, language, code):
    with pytest.raises(Exception):  # noqa: B017, PT011 - each fails in its own way
        reader.follow(Block("page.md:1", language, code))
