import inspect
import re
from importlib import import_module
from pkgutil import iter_modules

import pytest

import engine.plugin
from tools.surface.__main__ import main
from tools.surface.facts import CURRENT, breaks, read, releases, write
from tools.surface.listing import SLOW, list_files, list_interfaces
from tools.surface.page import PAGE, with_summary


@pytest.fixture(
    scope="module", params=["interfaces", pytest.param("files", marks=pytest.mark.slow)]
)
def listed(request):
    """One part of the list, from the code, and a function that takes that part of another list."""
    files = request.param == "files"
    facts = read(write(list_files() if files else list_interfaces()))
    return facts, lambda other: {s: t for s, t in other.items() if s.startswith(SLOW) == files}


def test_every_release_still_holds(listed):
    facts, part = listed
    assert "0.1" in releases()
    for version, old in releases().items():
        assert list(breaks(part(old), facts)) == [], f"This breaks programs written for {version}."


def test_nothing_is_public_by_accident(listed):
    facts, part = listed
    expected = part(read(CURRENT.read_text("utf-8")))
    difference = set(write(facts).splitlines()) ^ set(write(expected).splitlines())
    assert not difference, "Make it private, or run `make surface` and keep it for ever."


def test_the_page_sums_up_the_current_list():
    page = PAGE.read_text("utf-8")
    assert with_summary(page, read(CURRENT.read_text("utf-8"))) == page


def test_every_type_in_the_plugin_reference_can_be_imported():
    page = PAGE.with_name("reference").joinpath("plugin-api.md").read_text("utf-8")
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
