"""Each feature's check passes a backend that is right, and fails one that is subtly not."""

from dataclasses import replace

import pytest
import torch

from engine_attention.reference import ReferenceBackend
from engine_conformance.case import Failed
from engine_conformance.feature_run import FeatureRun, feature_specs
from engine_conformance.reference import HostDevice

SPECS = feature_specs("float32")


def respec(**changes):
    def spoil(attention):
        attention.spec = replace(attention.spec, **changes)

    return spoil


def around(method, change):
    """Calls `change(original, *arguments)` in place of a method."""

    def spoil(attention):
        original = getattr(attention, method)
        setattr(attention, method, lambda *args, **named: change(original, *args, **named))

    return spoil


def with_arrays(change):
    def prepare(original, batch):
        original(replace(batch, device=change(batch.device), host=change(batch.host)))

    return around("prepare", prepare)


def spill(share, memory):
    share(memory)
    torch.as_strided(memory, (1,), (1,), memory.storage_offset() - 1).zero_()


FAULTS = {
    "shared_pages": around("share", spill),
    "block_copies": around("write_blocks", lambda write, blocks, data: write(blocks[1:], data[1:])),
    "window": respec(window=12),
    "chunk": respec(chunk=48),
    "soft_cap": respec(soft_cap=None),
    "sinks": around("forward", lambda forward, layer, q, **_: forward(layer, q)),
    "lookahead": with_arrays(lambda arrays: replace(arrays, lookahead=None)),
    "partial": with_arrays(lambda a: replace(a, block_tables=abs(a.block_tables))),
    "encoder": respec(kind="standard"),
    "encoder_window": respec(window=12),
    "distance_bias": around("forward_with_bias", lambda run, i, q, bias: run(i, q, bias.flip(1))),
    "mla": respec(scale=576**-0.5),
    "sparse": around("forward", lambda forward, layer, q, **_: forward(layer, q)),
    "sparse_groups": respec(selected_group=2),
    "indexer": around("select", lambda select, layer, q, weights: select(layer, q, weights.abs())),
    "compression": around("write", lambda write, layer, k, v: write(layer, k.roll(1, 0), v)),
    "compressor": around("compress", lambda compress, at, s, v: compress(at, s, v.flip(1))),
    "conv": around("convolve", lambda convolve, layer, x, taps: convolve(0, x, taps)),
    "ssm": with_arrays(lambda a: replace(a, block_tables=a.block_tables * 0)),
    "delta": around(
        "delta_rule", lambda rule, at, q, k, v, logs, b: rule(at, q, k, v, logs[..., :1], b)
    ),
}


def run(feature, spoil):
    class Backend(ReferenceBackend):
        def create(self, spec, device):
            spoil(attention := super().create(spec, device))
            return attention

    FeatureRun(HostDevice(), Backend(), ReferenceBackend(), SPECS[feature], mixed=True).run()


@pytest.mark.parametrize("feature", sorted(ReferenceBackend.features - {"gqa", "fp8_kv"}))
def test_a_features_check_catches_a_fault(feature):
    assert feature in SPECS[feature].features
    run(feature, lambda attention: None)
    with pytest.raises(Failed):
        run(feature, FAULTS[feature])


def test_a_backend_is_never_given_a_spec_that_it_refuses():
    class Backend(ReferenceBackend):
        def refusal(self, spec, device):
            return "its windows cannot share pages" if spec.window and spec.shared_pages else None

        def create(self, spec, device):
            assert not self.refusal(spec, device)
            return super().create(spec, device)

    FeatureRun(HostDevice(), Backend(), ReferenceBackend(), SPECS["window"], mixed=True).run()
