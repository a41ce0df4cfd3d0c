import re
import subprocess
import sys
from pathlib import Path

import engine.plugin
import engine_triton
from engine.cli.app import COMMANDS, find_command
from engine.cli.terminal import flags_of
from engine.plugin import hookspecs

DOCS = Path(__file__).parents[2] / "docs"


def test_the_generated_pages_are_current():
    command = [sys.executable, "-m", "docs.generate", "--check"]
    result = subprocess.run(command, cwd=DOCS.parent, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr


def test_the_reference_has_every_public_name_and_hook():
    headings = re.findall(
        r"^### `(\w+)`", (DOCS / "reference/plugin-api.md").read_text(), re.MULTILINE
    )
    hooks = [name for name in vars(hookspecs) if name.startswith("engine_")]
    assert sorted(headings) == sorted(engine.plugin.__all__ + engine_triton.__all__ + hooks)


def test_the_command_reference_has_every_flag_of_every_command():
    text = (DOCS / "reference/cli.md").read_text("utf-8")
    sections = dict(re.findall(r"^## (.*)\n((?s:.*?))(?=^## |\Z)", text, re.MULTILINE))
    for words in COMMANDS:
        section = sections[f"`engine {words}`"]
        section += "".join(sections[t] for t in sections if f"[{t.lower()}]" in section)
        flags = {option.opts[0] for option in flags_of(find_command(words.split())).values()}
        assert {flag for flag in flags if not re.search(f"`{flag}[` ]", section)} == set(), words
