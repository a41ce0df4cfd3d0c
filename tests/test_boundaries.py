"""Core knows no hardware, and plugins know only the public API."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.boundaries import hardware_in_core, trespasses

ROOT = Path(__file__).parents[1]
PLUGINS = sorted(
    path.parent
    for pattern in ("plugins/*/engine_*/__init__.py", "attention_backends/engine_*/__init__.py")
    for path in ROOT.glob(pattern)
)


def offences(folder, check):
    found = {str(path): check(path.read_text("utf-8")) for path in folder.rglob("*.py")}
    assert found
    return {path: code for path, code in found.items() if code}


@pytest.mark.parametrize("folder", ["core", "kits"])
def test_core_never_asks_which_hardware_it_has(folder):
    assert offences(ROOT / folder, hardware_in_core) == {}


@pytest.mark.parametrize("package", PLUGINS, ids=lambda path: path.name)
def test_a_plugin_imports_only_the_public_api_and_patches_nothing(package):
    assert offences(package, lambda source: trespasses(source, package.name)) == {}


@pytest.mark.parametrize(
    "source",
    [
        "torch.cuda.synchronize()",
        "from torch import xpu",
        "import triton.language as tl",
        "importlib.import_module('triton')",
        "torch.version.hip",
        "x.is_cuda",
        "platform.name == 'acme'",
        "device.type != 'cpu'",
        "name in ('cuda', 'rocm')",
        "str(device).startswith('cuda')",
        "match name:\n case 'xla': pass",
    ],
)
def test_the_check_of_core_catches(source):
    assert hardware_in_core(source)


@pytest.mark.parametrize(
    "source",
    [
        "import engine",
        "from engine import LLM",
        "from engine.worker.runner import Runner",
        "from engine.plugin.ops import Ops",
        "from engine.plugin import hookspecs",
        "from engine.plugin import _NEEDS_TORCH",
        "from engine_triton.ops import _launch",
        "from engine_triton.device import GpuDevice",
        "from engine_attention.paged import PagedAttention",
        "import engine_cpu",
        "import_module('engine.worker')",
        "from engine.plugin import Ops\nOps.linear = mine",
        "from engine.plugin import Ops as Base\nsetattr(Base, 'linear', mine)",
        "import engine.plugin\nengine.plugin.ops._halves",
    ],
)
def test_the_check_of_plugins_catches(source):
    assert trespasses(source, "engine_acme")


@pytest.mark.parametrize(
    ("code", "banned"),
    [
        ("import engine.plugin", "torch numpy"),
        ("import engine.scheduler", "torch"),
        (
            "from engine.discovery import *; survey(load_plugins())",
            "torch numpy pydantic jax triton",
        ),
        (
            "from engine.discovery import *; build_config(load_plugins(), {'model': 'm'})",
            "torch numpy jax triton",
        ),
    ],
    ids=["plugin", "scheduler", "discovery", "settings"],
)
def test_the_light_half_imports_no_torch(code, banned):
    code += "; import sys; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert "engine.plugin" in loaded
    assert set(loaded) & set(banned.split()) == set()
