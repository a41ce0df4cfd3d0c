"""Each family cut up among workers, which are threads here, and in the dtypes of accelerators."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from threading import Barrier
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from engine import EngineError
from engine.models.builder.parts import Parts
from engine.models.builder.shard import Shard, Share
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.checkpoint.reader import stored_tensors
from engine.models.layers.rope import ROPE_ROWS
from engine.models.registry import model_spec
from engine.models.weights.formats import Formats
from engine.models.weights.loading import load_weights
from engine.plugin import Batch, BatchArrays, Bucket, Ops
from engine_attention.reference_attention import ReferenceAttention
from engine_attention.reference_recurrence import ReferenceRecurrence
from tests.support.families import EACH_FAMILY, SIZES, save_tiny

LENGTH, BLOCK, CPU = 40, 8, torch.device("cpu")
TOKENS = torch.arange(260, 260 + LENGTH, dtype=torch.int32).flip(0)


class StrictOps(Ops):
    """Refuses mixed dtypes, which torch would promote and a kernel would not."""

    def binary(self, kind, a, b):
        result = super().binary(kind, a, b)
        assert getattr(b, "dtype", a.dtype) == a.dtype
        assert result.shape == a.shape
        return result

    def concat(self, parts):
        assert len({part.dtype for part in parts}) == 1
        return super().concat(parts)

    def linear(self, x, weight, bias=None):
        assert x.dtype == getattr(torch, weight.format)
        return super().linear(x, weight, bias)


class Threads:
    """Collectives among threads."""

    def __init__(self, size):
        self.barrier, self.values = Barrier(size, timeout=30), [None] * size

    def member(self, rank):
        def everyone(x):
            self.values[rank] = x
            self.barrier.wait()
            values = list(self.values)
            self.barrier.wait()
            return values

        return SimpleNamespace(
            all_reduce=lambda x: sum(everyone(x)), all_gather=lambda x: torch.cat(everyone(x), -1)
        )


def one_sequence(share):
    """A step of all of TOKENS. Blocks that are not this share's are -1."""
    table = np.arange(LENGTH // BLOCK)
    table[table % share.size != share.rank] = -1
    slots = np.where(table.repeat(BLOCK) < 0, -1, np.arange(LENGTH))
    arrays = [np.int32(a) for a in ([LENGTH, 1, LENGTH], [0, LENGTH], [LENGTH], slots, [table])]
    device = BatchArrays(*map(torch.from_numpy, arrays))
    return Batch(Bucket(LENGTH, 1, LENGTH, LENGTH, LENGTH), device, BatchArrays(*arrays))


def worker(folder, shard=Shard(), peers=None, dtype="float32"):  # noqa: B008
    """Returns what runs its part of the model."""
    checkpoint, ops = Checkpoint(folder), StrictOps(getattr(torch, dtype), CPU)
    model = model_spec(checkpoint).build(parts := Parts(dtype, LENGTH, shard))
    parts.tensor_peers.value = parts.context_peers.value = peers
    with stored_tensors(model_spec(checkpoint).tensors(checkpoint), parts.names) as read:
        load_weights(parts, read, ops, Formats(model_spec(checkpoint).num_layers, dtype, None))
    for cache in parts.caches:
        kind = ReferenceRecurrence if cache.spec.recurrent else ReferenceAttention
        attention = kind(replace(cache.spec, block_size=BLOCK), CPU)
        attention.allocate(LENGTH // BLOCK)
        attention.prepare(one_sequence(shard.context if cache.spec.partial else Share()))
        cache.place = cache.source.place if cache.source else (attention, 0)
    every = torch.arange(LENGTH, dtype=torch.int32)
    inputs = dict.fromkeys(("positions", ROPE_ROWS, "logit_rows"), every)
    return lambda **more: model(ops, token_ids=TOKENS, **inputs, **more)


@pytest.fixture(scope="module", params=EACH_FAMILY)
def folder(request, tmp_path_factory):
    return save_tiny(request.param, tmp_path_factory.mktemp("shards") / request.param)


@pytest.fixture(scope="module")
def whole(folder):
    return worker(folder)()


@pytest.mark.parametrize(
    ("axis", "size"),
    [("tensor", 3), *(pytest.param(x, 2, marks=pytest.mark.slow) for x in ("context", "tensor"))],
)
def test_workers_that_share_each_layer_give_the_same_logits(folder, whole, axis, size):
    if (folder.name, axis) == ("deepseek_v4", "context"):
        with pytest.raises(EngineError, match="--decode-context-parallel-size"):
            worker(folder, Shard(context=Share(0, size)))
        return
    threads = Threads(size)
    runs = [
        worker(folder, Shard(**{axis: Share(rank, size)}), threads.member(rank))
        for rank in range(size)
    ]
    with ThreadPoolExecutor(size) as pool:
        for logits in [pool.submit(run) for run in runs]:
            torch.testing.assert_close(logits.result(), whole, rtol=0, atol=2e-4)


def test_stages_give_the_same_logits_or_are_refused(folder, whole):
    stages = (worker(folder, Shard(pipeline=Share(rank, 2))) for rank in range(2))
    if folder.name in ("gemma3n_text", "gemma4_text"):
        with pytest.raises(EngineError, match="--pipeline-parallel-size"):
            next(stages)
    else:
        first, second = stages
        torch.testing.assert_close(second(residual=first()), whole, rtol=0, atol=1e-5)


def test_it_runs_with_16_bit_activations(folder, whole):
    dtype, tolerance = "float16", 0.03
    if folder.name in ("gemma2", "gemma3_text"):
        with pytest.raises(EngineError, match=r"overflow float16.*--dtype bfloat16"):
            worker(folder, dtype=dtype)
        dtype, tolerance = "bfloat16", 0.15
    logits = worker(folder, dtype=dtype)()
    assert logits.dtype == torch.float32
    # Rounding may change a token's experts or keys, and so a few rows by a lot.
    assert (logits - whole).abs().amax(dim=1).median() < tolerance


def test_mambas_stream_is_float32_if_its_config_says_so(tmp_path, monkeypatch):
    binary, added = StrictOps.binary, []

    def noted(self, kind, a, b):
        if kind == "add" and a.shape == (LENGTH, SIZES["hidden_size"]):
            added.append(a.dtype)
        return binary(self, kind, a, b)

    monkeypatch.setattr(StrictOps, "binary", noted)
    for wide in (True, False):
        folder = save_tiny("mamba2", tmp_path / str(wide), residual_in_fp32=wide)
        worker(folder, dtype="bfloat16")()
    assert added == [torch.float32] * 2 + [torch.bfloat16] * 2
    folder = save_tiny("mamba2", tmp_path / "deep", num_hidden_layers=4)
    stage = worker(folder, Shard(pipeline=Share(0, 2)), dtype="bfloat16")
    assert stage().dtype == torch.bfloat16
