"""A vendor's first afternoon: the scaffold."""

import re
import shutil

import pytest

from engine.cli import main
from tests.support.boundaries import trespasses
from tests.support.models import load_reference, reference_logprobs
from tests.support.server import serve
from tests.support.venvs import layered_venv, shell


def new(*arguments):
    with pytest.raises(SystemExit) as ending:
        main(["plugin", "new", *map(str, arguments)])
    return ending.value.code


def test_the_scaffold_is_short_and_uses_only_the_public_api(tmp_path):
    assert new("acme", "--dir", tmp_path) == 0
    files = [p for p in tmp_path.rglob("*") if p.is_file() and p.parent.name != "tests"]
    assert len(files) == 4
    assert sum(len(file.read_text().splitlines()) for file in files) <= 80
    for file in tmp_path.glob("engine_acme/*.py"):
        assert trespasses(file.read_text(), "engine_acme") == []


@pytest.mark.parametrize("typed", ["my_npu", " My-NPU ", "engine-my-npu"])
def test_a_name_is_taken_as_people_type_it(tmp_path, monkeypatch, typed):
    monkeypatch.chdir(tmp_path)
    assert new(typed) == 0
    source = (tmp_path / "engine-my-npu" / "engine_my_npu" / "__init__.py").read_text()
    assert 'class MyNpuPlatform(Platform):\n    name = "my_npu"' in source


@pytest.mark.parametrize(
    "name", ["", "9lives", "../up", "a b", 'a"b', "a_", "é", "a" * 41, "cpu", "triton", "auto"]
)
def test_a_name_that_would_not_work_writes_nothing(tmp_path, capsys, name):
    assert new(name, "--dir", tmp_path / "new") == 1
    assert re.search("cannot name a platform|is taken", capsys.readouterr().err)
    assert not list(tmp_path.iterdir())


def test_an_unknown_home_is_named(capsys):
    assert new("acme", "--dir", "~no-such-user/acme") == 1
    assert "unknown user's home" in capsys.readouterr().err


def test_nothing_is_overwritten(tmp_path, capsys):
    (mine := tmp_path / "README.md").write_text("mine")
    assert new("acme", "--dir", tmp_path) == new("acme", "--dir", mine) == 1
    assert re.search("is not empty.*\n.*Cannot write", capsys.readouterr().err)
    assert (list(tmp_path.iterdir()), mine.read_text()) == ([mine], "mine")


@pytest.fixture(scope="module")
def scaffolded(tmp_path_factory):
    """The folder of a new plugin that has been installed, and the environment that has it."""
    folder = tmp_path_factory.mktemp("scaffolded")
    environment = layered_venv(folder / "venv")
    shell("engine plugin new my-npu && pip install ./engine-my-npu", folder, environment)
    shutil.rmtree(folder / "engine-my-npu" / "engine_my_npu")  # Only the wheel's copy may run.
    return folder / "engine-my-npu", environment


def test_a_scaffolded_plugin_passes_the_quick_check(scaffolded):
    output = shell("engine plugin check my_npu --quick --dtype float32", *scaffolded)
    assert re.search(r"passed +model +prefix reuse", output)


@pytest.mark.slow
def test_a_scaffolded_plugin_passes_its_own_tests_with_the_whole_check(scaffolded):
    assert "3 passed" in shell("python -m pytest", *scaffolded)


def test_a_scaffolded_plugin_serves_what_transformers_computes(scaffolded, tiny_chat_llama):
    (site,) = scaffolded[0].parent.glob("venv/lib/*/site-packages")
    with serve(tiny_chat_llama, "--platform", "my-npu", env={"PYTHONPATH": str(site)}) as server:
        prompt = [5, 6, 7]
        reply = server.client().completions.create(
            model=str(tiny_chat_llama), prompt=prompt, max_tokens=1, temperature=0, logprobs=0
        )
        assert "my_npu (asked for by --platform)" in server.log
    expected = reference_logprobs(load_reference(tiny_chat_llama), prompt)[-1].max()
    assert reply.choices[0].logprobs.token_logprobs == pytest.approx([expected], abs=1e-4)
