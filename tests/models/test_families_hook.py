"""Families that a package adds through `engine_models`, and the manual's native one."""

import json
import os
import re
import sys
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from engine import EngineError
from engine.discovery import load_plugins
from engine.models.families import DECODERS
from engine.models.families.gguf import GGUF_FAMILIES
from tests.support.families import assert_parity, load_eagerly, save_random, save_tiny, tiny_llm
from tests.support.gguf_files import write_gguf
from tests.support.tier import make_checks_impossible

MANUAL = Path(__file__).parents[2] / "docs/models.md"


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Puts a plugin with this source on our path and our children's, and returns it as loaded."""
    site = tmp_path / "site"
    (info := site / "acme-1.0.dist-info").mkdir(parents=True)
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: acme\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[engine.plugins.v1]\nacme = acme_models\n")

    def install(source):
        (site / "acme_models.py").write_text(source)
        monkeypatch.syspath_prepend(site)
        monkeypatch.setenv("PYTHONPATH", str(site), prepend=os.pathsep)
        __import__("acme_models")  # Spares discovery its trial in a child process.
        return next(plugin for plugin in load_plugins().installed if plugin.name == "acme")

    yield install
    sys.modules.pop("acme_models", None)


def example(word):
    """The one program in the manual that has this word."""
    programs = re.findall(r"```python\n(.*?)```", MANUAL.read_text("utf-8"), re.DOTALL)
    [source] = (each for each in programs if word in each)
    return source


def returning(families):
    head = "from engine.plugin import ModelFamily, hookimpl\n"
    return f"{head}@hookimpl\ndef engine_models():\n    return [{families}]\n"


@pytest.fixture
def acme(tmp_path, install):
    """The manual's plugin, a model of its architecture, and the Qwen3 that it was made from."""
    assert not install(example("engine_models")).fault
    folder = save_tiny("qwen3", tmp_path / "acme")
    tensors = load_file(path := folder / "model.safetensors")
    save_file({n.replace("model.layers.", "blocks."): t for n, t in tensors.items()}, path)
    values = json.loads((folder / "config.json").read_text())
    values |= {"architectures": ["AcmeForCausalLM"], "depth": values.pop("num_hidden_layers")}
    (folder / "config.json").write_text(json.dumps(values | {"model_type": "acme"}))
    return folder, load_eagerly(save_tiny("qwen3", tmp_path / "qwen3"))


@pytest.mark.parametrize("backend", ["uni", pytest.param("mp", marks=pytest.mark.slow)])
def test_an_added_family_is_served(acme, backend):
    folder, reference = acme
    assert_parity(folder, reference=reference, distributed_executor_backend=backend)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda values: values.update(alibi=True), "ALiBi"),
        (lambda values: values.pop("depth"), "adds AcmeForCausalLM failed.*KeyError: 'depth'"),
    ],
    ids=["refused", "failed"],
)
def test_what_its_config_mapping_raises_is_reported(acme, change, message):
    change(values := json.loads((path := acme[0] / "config.json").read_text()))
    path.write_text(json.dumps(values))
    with pytest.raises(EngineError, match=message):
        tiny_llm(acme[0])


def test_a_plugin_can_vouch_for_the_transformers_tier(tmp_path, install, monkeypatch):
    folder = save_random("olmo2", tmp_path / "model")
    make_checks_impossible(monkeypatch, tmp_path)
    with pytest.raises(EngineError, match="--allow-unverified-model"):
        tiny_llm(folder)
    install(returning('ModelFamily("Olmo2ForCausalLM")'))
    assert_parity(folder)


@pytest.mark.parametrize(
    ("families", "fault"),
    [
        ("'A'", "must return a list of ModelFamily"),
        ("ModelFamily('An A')", "architecture is 'An A'"),
        ("ModelFamily('A', 'llama')", "is like 'llama', which is none of LlamaForCausalLM"),
        ("ModelFamily('A', config=dict)", "needs `like`"),
        ("ModelFamily('A', 'LlamaForCausalLM', {'a': 'b'})", "must be a function"),
        ("ModelFamily('A', 'LlamaForCausalLM', lambda c: c)", "cannot be sent to a worker"),
        ("ModelFamily('A', 'LlamaForCausalLM', tensors={'(': ''})", "cannot rename '('"),
        ("ModelFamily('A', 'LlamaForCausalLM', tensors={'a': r'\\1'})", "cannot rename 'a'"),
        ("ModelFamily('A'), ModelFamily('A')", "repeats the architecture 'A'"),
    ],
)
def test_a_broken_family_is_its_plugins_fault(install, families, fault):
    plugin = install(returning(families))
    assert fault in plugin.fault
    assert not plugin.models


@pytest.mark.parametrize("form", ["safetensors", pytest.param("gguf", marks=pytest.mark.slow)])
def test_the_manuals_native_family_is_served(tmp_path, monkeypatch, form):
    exec(example("GGUF_FAMILIES"), page := {})
    for table, name in ((DECODERS, "DECODERS"), (GGUF_FAMILIES, "GGUF_FAMILIES")):
        [row] = page[name].items()
        monkeypatch.setitem(table, *row)
    model = folder = save_random("ernie4_5", tmp_path, head_dim=16)
    if form == "gguf":
        write_gguf(folder, model := tmp_path / "model.gguf")
    assert_parity(model, reference=load_eagerly(folder), model_impl="native")
