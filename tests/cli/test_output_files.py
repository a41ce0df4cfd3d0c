"""A command's earlier result stays until the new one is whole."""

import errno
from pathlib import Path

import pytest

from engine import EngineError
from engine.cli.bench import _save
from engine.cli.output_files import replacing
from engine.plugin import Config
from engine_bench.options import Output
from engine_bench.startup import Launch


def fill_the_disk(file):
    with open(file, "w") as opened:
        opened.write("half")
    raise OSError(errno.ENOSPC, "No space left on device")


@pytest.mark.parametrize(("flag", "name"), [("output_json", "old.json"), ("plot", "old.svg")])
def test_a_benchmark_that_cannot_be_saved_leaves_the_earlier_one(tmp_path, monkeypatch, flag, name):
    (file := tmp_path / name).write_text("earlier")
    launches: list[Launch] = []
    with monkeypatch.context() as full:
        full.setattr(Path, "write_text", lambda path, *_, **__: fill_the_disk(path))
        full.setattr("matplotlib.figure.Figure.savefig", lambda _, to, **__: fill_the_disk(to))
        with pytest.raises(EngineError, match=f"Cannot write {file}: No space"):
            _save("startup", Config("m"), Output(**{flag: file}), {}, launches)
    assert (file.read_text(), list(tmp_path.iterdir())) == ("earlier", [file])
    _save("startup", Config("m"), Output(**{flag: file}), {}, launches)
    assert file.read_text().startswith("<?xml" if flag == "plot" else "{")


def test_a_link_goes_on_pointing_at_the_new_result(tmp_path):
    (target := tmp_path / "target").write_text("earlier")
    (link := tmp_path / "link").symlink_to(target)
    with replacing(link) as draft:
        draft.write_text("new")
        assert target.read_text() == "earlier"
    assert (link.is_symlink(), target.read_text()) == (True, "new")


def test_a_file_that_is_mounted_by_itself_is_written_in_place(tmp_path, monkeypatch):
    def busy(*_):
        raise OSError(errno.EBUSY, "Device or resource busy")

    monkeypatch.setattr(Path, "replace", busy)
    (file := tmp_path / "mounted").write_text("earlier")
    with replacing(file) as draft:
        draft.write_text("new")
    assert (file.read_text(), list(tmp_path.iterdir())) == ("new", [file])
