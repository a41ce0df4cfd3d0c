import inspect
import re
from importlib import import_module
from pkgutil import iter_modules

import pytest

import engine.plugin
from tools.checkout import ROOT
from tools.surface.__main__ import main
from tools.surface.facts import CURRENT, Break, read, write
from tools.surface.listing import (
    SLOW,
    STUBS,
    broken_facts,
    broken_python,
    list_files,
    list_interfaces,
    list_python,
    releases,
)

ACCIDENT = "Make it private, or run `make surface` and keep it for ever."


@pytest.fixture(
    scope="module", params=["interfaces", pytest.param("files", marks=pytest.mark.slow)]
)
def listed(request):
    """One part of the list, from the code, and a function that says if a subject is of it."""
    files = request.param == "files"
    facts = read(write(list_files() if files else list_interfaces()))
    return facts, lambda subject: subject.startswith(SLOW) == files


@pytest.fixture(scope="module")
def stubs():
    return list_python()


def test_every_release_still_holds(listed):
    assert "0.1" in releases()
    assert list(broken_facts(*listed)) == []


def test_every_release_of_the_python_api_still_holds(stubs):
    assert list(broken_python(stubs)) == []


def test_a_mention_in_the_changelog_does_not_excuse_a_break():
    flag = "command engine serve --api-key"
    assert Break(flag, "is gone").is_named((ROOT / "CHANGELOG.md").read_text("utf-8"))
    facts = {s: t for s, t in read(CURRENT.read_text("utf-8")).items() if s != flag}
    assert f"{flag}: is gone (since 0.1)" in broken_facts(facts)


def test_nothing_is_public_by_accident(listed):
    facts, wanted = listed
    expected = {s: t for s, t in read(CURRENT.read_text("utf-8")).items() if wanted(s)}
    assert not set(write(facts).splitlines()) ^ set(write(expected).splitlines()), ACCIDENT


def test_no_python_name_is_public_by_accident(stubs):
    recorded = {file.stem: file.read_text("utf-8") for file in (STUBS / "current").glob("*.pyi")}
    assert stubs == recorded, ACCIDENT


def test_every_type_in_the_plugin_reference_can_be_imported():
    page = (ROOT / "docs/reference/plugin-api.md").read_text("utf-8")
    shown = set(re.findall(r"(?::|->|\|) ([A-Z]\w+)", " ".join(re.findall(r"`(.+?)`", page))))
    ours = set()
    for found in iter_modules(engine.plugin.__path__):
        source = inspect.getsource(import_module(f"engine.plugin.{found.name}"))
        ours.update(re.findall(r"^(?:class )?([A-Z]\w+)\b(?! = TypeVar)", source, re.MULTILINE))
    assert {"Unary", "Weight"} <= shown & ours <= set(engine.plugin.__all__)


@pytest.mark.parametrize(("version", "words"), [("0.1", "never changes"), ("../0.1", "such as")])
def test_a_released_list_cannot_be_written_again(version, words, monkeypatch, capsys):
    monkeypatch.setattr("sys.argv", ["surface", "--release", version])
    with pytest.raises(SystemExit):
        main()
    assert words in capsys.readouterr().err
