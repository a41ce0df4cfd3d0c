"""The default compiler. Each piece takes seconds, so these tests are few."""

import tempfile
from unittest.mock import patch

import pytest
import torch

from engine.plugin import Config, EngineError, Inductor, Weight
from tests.support.compiling import BUDGET, assert_like_eager, compile_function, counters
from tests.support.families import save_tiny
from tests.support.models import SMALL, real_folder


@pytest.fixture(autouse=True)
def frugal():
    from torch._inductor import config

    with config.patch({"compile_threads": 1, "cpp.vec_isa_ok": True}):
        yield


def test_its_code_is_right_for_every_count_and_loads_with_no_toolchain(device, monkeypatch):
    scale, bias = torch.randn(8), torch.randn(32)
    weight, ops = Weight((32, 8), "float32", (torch.randn(32, 8),)), device.ops("float32")

    def model(ops, x):
        return ops.gated_act("silu", ops.linear(ops.rms_norm(x, scale, 1e-5), weight, bias))

    config = Config("model", compile_backend="inductor")
    assert compile_function(device, model, config=config)[1]["pieces compiled"] == 1
    monkeypatch.setenv("PATH", "")
    with patch.object(Inductor, "compile", side_effect=AssertionError):
        compiled, _ = compile_function(device, model, config=config)
    for tokens in range(1, BUDGET + 1):
        x = torch.randn(tokens, 16)[:, ::2]
        torch.testing.assert_close(compiled(ops, x=x), model(ops, x), rtol=1e-4, atol=1e-4)


def test_a_temporary_folder_that_it_cannot_use_is_refused_by_name(device, tmp_path, monkeypatch):
    (folder := tmp_path / "my files").mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(folder))
    config = Config("model", compile_backend="inductor")
    with pytest.raises(EngineError, match=r"my files.*Set TMPDIR"):
        compile_function(device, lambda ops, x: ops.unary("exp", x), config=config)


@pytest.mark.slow
def test_smollm2_gives_eagers_tokens():
    settings = {"compile_backend": "inductor", "kv_cache_memory_bytes": 32 << 20}
    notes = assert_like_eager(real_folder(SMALL), compile_sizes=[1], **settings)
    assert "31 pieces, 3 distinct" in notes["compile"]


@pytest.mark.slow
def test_a_windowed_mixture_of_experts_gives_eagers_tokens(tmp_path):
    model = save_tiny("mixtral", tmp_path / "model", sliding_window=11)
    assert_like_eager(model, compile_backend="inductor")


@pytest.mark.slow
@pytest.mark.parametrize(("tier", "platform"), [("native", "cpu"), ("transformers", "acme")])
def test_both_tiers_give_eagers_tokens(tiny_llama, tier, platform):
    settings = {"model_impl": tier, "platform": platform, "allow_unverified_model": True}
    notes = assert_like_eager(tiny_llama, compile_backend="inductor", **settings)
    assert counters(notes["compile"])["pieces compiled"] > 0
