"""What the manual names exists, and what is public is named in it."""

import re
from functools import cache, wraps
from inspect import signature
from unittest.mock import patch

import pytest

import engine
from engine.cli.flags import with_settings
from tests.docs.pages import EXAMPLES, PAGES, ROOT, anchors, blocks, code_spans, links
from tests.docs.reader import make_recipe, run_engine

SOURCE_FOLDERS = (
    "core",
    "kits",
    "plugins",
    "attention_backends",
    "tests",
    "tools",
    "benchmarks",
    "docs",
)
# Those of Docker, Ray and pip, and the tutorial's own.
OTHER_FLAGS = {"--block", "--cap-add", "--gpus", "--shm-size", "--num-cpus", "--find-links"}
OTHER_FLAGS |= {"--acme-reserve-bytes"}

each_page = pytest.mark.parametrize("page", PAGES)


def sources(*folders):
    return [
        p for f in folders for p in (ROOT / f).rglob("*") if p.suffix in (".py", ".tmpl", ".md")
    ]


def flags_in(text):
    return set(re.findall(r"(?<![\w-])--[a-z][a-z0-9-]*[a-z0-9]\b", text.replace("--no-", "--")))


@cache
def known_flags():
    """The command reference's, and the scripts' that measure and check."""
    reference = flags_in((ROOT / "docs/reference/cli.md").read_text("utf-8").partition("<!--")[2])
    scripts = flags_in("".join(p.read_text("utf-8") for p in sources("benchmarks", "tools")))
    return reference | scripts | OTHER_FLAGS | {"--help", "--version"}


def parses(arguments):
    """Whether the real CLI accepts these flags and their values. The command itself is left out."""

    def idle(command, plugins):
        return with_settings(wraps(command)(lambda **_: None), plugins)

    with patch("engine.cli.flags.with_settings", idle):
        return run_engine(arguments) == 0


@each_page
def test_links_lead_somewhere(page):
    for link in links(page):
        if not re.match("https?://", link):
            path, _, anchor = link.partition("#")
            target = (ROOT / page).parent / path if path else ROOT / page
            assert target.exists(), link
            assert not anchor or anchor in anchors(target.resolve()), link


def test_every_page_and_example_is_linked_from_another():
    linked = {
        ((ROOT / page).parent / link.partition("#")[0]).resolve()
        for page in PAGES
        for link in links(page)
    }
    assert [page for page in PAGES + EXAMPLES if (ROOT / page).resolve() not in linked] == []


@each_page
def test_source_paths_exist(page):
    paths = [s for s in code_spans(page) if re.fullmatch(rf"({'|'.join(SOURCE_FOLDERS)})/\S+", s)]
    assert [path for path in paths if not any(ROOT.glob(path.rstrip("/")))] == []


def test_the_pages_that_the_source_names_exist():
    files = [
        *sources("core", "kits", "plugins", "benchmarks", "tools"),
        ROOT / "Makefile",
        ROOT / "Dockerfile",
    ]
    named = {(f, p) for f in files for p in re.findall(r"docs/[\w/-]+\.md", f.read_text("utf-8"))}
    assert [(file, page) for file, page in named if not (ROOT / page).exists()] == []


@each_page
def test_flags_in_the_text_exist(page):
    assert flags_in(" ".join(code_spans(page))) - known_flags() == set()


@each_page
def test_make_targets_exist(page):
    shell = [text for b in blocks(page) if b.language == "sh" for text, _ in b.commands()]
    for target in set(re.findall(r"^make ([a-z-]+)", "\n".join(shell + code_spans(page)), re.M)):
        assert make_recipe(target)


@each_page
def test_engine_commands_parse_even_in_blocks_that_are_not_run(page):
    for block in blocks(page):
        if block.language == "sh" and not block.runs:
            for text, words in block.commands():
                while words and re.match(r"\w+=", words[0]):  # Environment variables.
                    words.pop(0)
                assert words[:1] != ["engine"] or parses(words[1:]), f"{block.place}: {text}"


def test_a_command_is_parsed_by_the_real_cli_and_not_run():
    assert parses(["complete", "./no-such-model", "Hello", "--max-tokens", "1"])
    assert not parses(["complete", "./no-such-model", "Hello", "--max-tokns", "1"])
    assert not parses(["complete", "./no-such-model", "Hello", "--dtype", "int3"])


@pytest.mark.parametrize(
    ("pattern", "pages"),
    [
        (r"route \w+ (/[\w/.]*?)/?(?:[\s:{]|$)", ["docs/serving.md", "docs/workloads.md"]),
        (r"metric engine_(\w+)", ["docs/reference/http.md"]),
        (r"variable (ENGINE_\w+)", ["docs/reference/cli.md"]),
        (r"extra \S+\[(.+)\]", ["docs/platforms.md"]),
    ],
    ids=["routes", "metrics", "variables", "extras"],
)
def test_what_is_public_is_in_the_manual(pattern, pages):
    surface = (ROOT / "tests/compatibility/surface.txt").read_text("utf-8")
    names = re.findall(f"^{pattern}", surface, re.MULTILINE)
    assert names
    assert set(names) - mentioned(*pages) == set()


def test_the_python_api_is_in_the_manual():
    names = {name for name in engine.__all__ if name[0].isupper()}
    for params in (engine.SamplingParams, engine.PoolingParams):
        names.update(signature(params).parameters)
    assert names - mentioned("docs/python.md", "docs/workloads.md") == set()


def mentioned(*pages):
    return {w for page in pages for s in code_spans(page) for w in re.findall(r"[\w/.-]+", s)}
