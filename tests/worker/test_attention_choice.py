from dataclasses import replace

import pytest

from engine import EngineError
from engine.plugin import AttentionSpec, Device
from engine.worker.attention.choice import choose_attention
from engine_attention.reference import ReferenceBackend

SPEC = AttentionSpec(2, 4, 2, 16, 0.25, "float32", "float32")


class Listing(Device):
    def __init__(self, *names):
        self.names = names

    def free_memory(self):
        return 2**30

    def attention_priority(self, spec):
        return self.names


def backend(name, **members):
    return type(name, (ReferenceBackend,), {"name": name, **members})()


def mis_scaled(self, spec, device):
    return ReferenceBackend().create(replace(spec, scale=1.0), device)


BACKENDS = {
    b.name: b
    for b in (
        backend("no_gqa", features=frozenset()),
        backend("half", dtypes=("float16",)),
        backend("wide", head_sizes=(64, 128)),
        backend("shy", refusal=lambda self, spec, device: "it is shy"),
        backend("crashing", create=lambda self, spec, device: 1 / 0),
        backend("wrong", create=mis_scaled),
        ReferenceBackend(),
    )
}


def test_each_backend_passed_over_has_its_reason():
    choice = choose_attention(BACKENDS, SPEC, Listing("missing", *BACKENDS))
    assert choice.backend.name == "reference"
    refusals = dict(choice.refusals)
    assert refusals.pop("wrong").startswith("its trial run differs from the reference")
    assert refusals == {
        "missing": "it is not installed",
        "no_gqa": "it lacks the feature gqa",
        "half": "it takes float16, not float32",
        "wide": "it does not take head size 16",
        "shy": "it is shy",
        "crashing": "its trial run raised ZeroDivisionError: division by zero",
    }


@pytest.mark.parametrize("limit", [{"window": 4096}, {"chunk": 8192}, {"soft_cap": 50.0}], ids=str)
def test_the_trial_notices_a_backend_that_ignores_a_real_models_limit(limit):
    def unlimited(self, spec, device):
        return ReferenceBackend().create(replace(spec, **dict.fromkeys(limit)), device)

    backends = BACKENDS | {"careless": backend("careless", create=unlimited)}
    choice = choose_attention(backends, replace(SPEC, **limit), Listing("careless", "reference"))
    assert "differs from the reference" in choice.refusals["careless"]


def test_a_forced_backend_never_falls_back():
    with pytest.raises(EngineError, match="shy: it is shy"):
        choose_attention(BACKENDS, SPEC, Listing("reference"), forced="shy")
    with pytest.raises(EngineError, match=r"no attention backend 'flash'.*reference"):
        choose_attention(BACKENDS, SPEC, Listing("reference"), forced="flash")


@pytest.mark.parametrize("block_size", [1, 2, 3, 4, 16, 256])
@pytest.mark.parametrize("kv_dtype", ["float32", "fp8"])
def test_the_trial_takes_any_block_size(block_size, kv_dtype):
    spec = replace(SPEC, block_size=block_size, kv_dtype=kv_dtype)
    assert not choose_attention(BACKENDS, spec, Listing("reference")).refusals
