"""Follows a page as its reader would. docs/contributing.md states the conventions."""

import io
import json
import logging
import re
import subprocess
import tomllib
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest
import yaml

from engine.cli import main
from tests.docs.pages import EXAMPLES, ROOT, Block
from tests.support.models import SMALL
from tests.support.server import serve

ADDRESS = "http://127.0.0.1:8000"
_CURL = 'curl() { command curl --noproxy "*" --silent --show-error --fail-with-body "$@"; }\n'


class Servers:
    """Runs one `engine serve` at a time. Pages that ask for the same one in turn share it."""

    def __init__(self):
        self._running = ExitStack()
        self._arguments = self._url = None

    def start(self, arguments):
        if arguments != self._arguments:
            self.close()
            server = self._running.enter_context(serve(*arguments))
            server.http.get("/health").raise_for_status()
            self._arguments, self._url = arguments, server.url
        return self._url

    def close(self):
        self._running.close()
        self._arguments = None


class Reader:
    """Works in the current folder. Python and most commands run in this process, for speed.

    A `model` other than SMALL stands in for it, and what a block then prints is not checked.
    """

    def __init__(self, servers, capfd, model):
        self.model = model
        self._servers = servers
        self._capfd = capfd
        self._url = None

    def follow(self, block):
        self._capfd.readouterr()
        # An example takes another model as its argument. A page's reader types the other name.
        if block.place in EXAMPLES:
            arguments = [self.model] if self.model != SMALL and SMALL in block.code else []
        else:
            arguments, block = [], replace(block, code=block.code.replace(SMALL, self.model))
        if block.file:
            Path(block.file).parent.mkdir(parents=True, exist_ok=True)
            Path(block.file).write_text(block.code, "utf-8")
        elif block.language == "python":
            program = compile(self._addressed(block.code), block.place, "exec")
            with patch("sys.argv", [block.place, *arguments]):
                exec(program, {"__name__": "page"})
        elif block.language == "sh":
            for text, words in block.commands():
                self._run(text, [self.model if word == "MODEL" else word for word in words])
        else:
            _READERS[block.language](block.code)
        if block.promised and self.model == SMALL:
            block.check_output(self._capfd.readouterr().out)

    def _run(self, text, words):
        if words == ["make", "serve"]:
            other = [] if self.model == SMALL else [f"MODEL={self.model}"]
            words = ["engine", *make_recipe("serve", *other)[-1][1:]]
        if words[:2] == ["engine", "serve"]:
            self._url = self._servers.start(words[2:])
        elif words[0] == "engine" and not {"|", ">", "&&"} & set(words):
            assert run_engine([self._addressed(word) for word in words[1:]]) == 0, text
        else:
            assert not {"make", "pip", "docker"} & set(words), f"Mark this block as not run: {text}"
            subprocess.run(
                ["bash", "-eo", "pipefail", "-c", _CURL + self._addressed(text)], check=True
            )

    def _addressed(self, text):
        """With the address of the page's own server, or else of the one that `make serve` runs."""
        others = re.findall(r"//(?:localhost|127\.0\.0\.1)\S*", text.replace(ADDRESS, ""))
        assert not others, f"The only server is at {ADDRESS}"
        if ADDRESS in text:
            self._url = self._url or self._servers.start([self.model])
            text = text.replace(ADDRESS, self._url)
        return text


def run_engine(arguments):
    """The exit status of the `engine` command, to which a user types one line."""
    typed = io.TextIOWrapper(io.BytesIO(b"Hello\n"))
    logger = logging.getLogger("engine")  # A command sets this up for the rest of its process.
    with ExitStack() as undo:
        undo.callback(logger.setLevel, logger.level)
        undo.enter_context(patch.multiple(logger, handlers=[], propagate=logger.propagate))
        with patch("sys.stdin", typed), pytest.raises(SystemExit) as ending:
            main(arguments)
    return ending.value.code


def make_recipe(target, *variables):
    """The words of the commands that make would run. It runs none, and fails on no such target."""
    command = ["make", "--dry-run", "--no-print-directory", target, *variables]
    lines = subprocess.run(command, cwd=ROOT, check=True, capture_output=True, text=True).stdout
    return [words for _, words in Block("Makefile", "sh", lines).commands()]


def _json_lines(text):
    """One value, or one on each line."""
    decoder = json.JSONDecoder()
    while text := text.strip():
        text = text[decoder.raw_decode(text)[1] :]


_READERS = {"json": _json_lines, "toml": tomllib.loads, "yaml": yaml.safe_load, "text": str}
