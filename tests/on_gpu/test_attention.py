"""Our paged attention on a real GPU, against dense attention."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import fields

import pytest
import torch

from engine_attention import hardware
from engine_attention.tuning import Tuner
from tests.support.dense_attention import Contexts, spec_of

DEVICE = torch.accelerator.current_accelerator()
MLA = {"heads": 16, "kv_heads": 1, "size": 576, "kind": "mla", "value_size": 512}
SPECS = {
    "llama": spec_of(32, 8),
    "odd": spec_of(7, 1, 80, "float16", block_size=24),
    "float32": spec_of(4, 2, 64, "float32"),
    "window and sinks": spec_of(16, 2, 64, window=700, sinks=True),
    "soft cap and lookahead": spec_of(4, 2, 256, soft_cap=3.0, lookahead=True),
    "chunk and partial": spec_of(10, 2, chunk=2048, partial=True),
    "encoder": spec_of(4, 4, 64, kind="encoder"),
    "head of 512": spec_of(8, 1, 512),
    "mla": spec_of(**MLA),
    "sparse": spec_of(**MLA, top_k=512),
}
if hardware.identify(DEVICE).fp8:
    SPECS["fp8"] = spec_of(kv_dtype="fp8")
INVARIANT = ["llama", "window and sinks", "mla"]
LENGTHS = [9000, 1500, 700, 130, 17, 1]
DECODES = [(seq, length - 1, length) for seq, length in enumerate(LENGTHS)]
MIXED = [(1, 1499, 1500), (0, 8900, 9000), (2, 0, 700), (3, 127, 130), (4, 0, 17), (5, 0, 1)]


@pytest.fixture(scope="module")
def contexts():
    """Each spec's sequences, with the kernels compiled side by side."""

    def build(name, invariant):
        built = Contexts(SPECS[name], LENGTHS, DEVICE, Tuner(invariant))
        built.attend(MIXED)
        return built

    cases = [(name, False) for name in SPECS] + [(name, True) for name in INVARIANT]
    with ThreadPoolExecutor(8) as pool:
        futures = {case: pool.submit(build, *case) for case in cases}
    return lambda name, invariant=False: futures[name, invariant].result()


@pytest.mark.parametrize("name", SPECS)
def test_matches_dense_attention(contexts, name):
    each = contexts(name)
    if name == "encoder":
        return each.check([(seq, 0, LENGTHS[seq]) for seq in range(1, 6)], tokens=2400, seqs=8)
    each.check(MIXED, tokens=1024, seqs=256, query_len=1024)
    each.check(DECODES, tokens=8, seqs=8)
    each.check(DECODES[:1])
    each.check([(0, 8995, 9000), (1, 1498, 1500)], tokens=16, seqs=16, query_len=16)
    each.check([(0, 8960, 9000)], tokens=64, seqs=64, query_len=64)
    each.check([(1, 0, 1500)])


@pytest.mark.parametrize("name", INVARIANT)
def test_invariant_bits_depend_on_neither_batch_nor_chunking(contexts, name):
    each = contexts(name, True)
    whole = [each.attend([(seq, 0, length)]) for seq, length in enumerate(LENGTHS)]
    each.check([(1, 0, 1500)], whole[1])
    crowd = [(0, stop - 1, stop) for stop in range(8000, 9000, 5)]
    for pieces in MIXED, DECODES, DECODES[:1], crowd, [(0, 8995, 9000)], [(0, 5003, 5050)]:
        expected = torch.cat([whole[seq][first:stop] for seq, first, stop in pieces])
        assert torch.equal(each.attend(pieces), expected), pieces[:6]


def test_a_graph_of_padding_serves_any_lengths_with_the_same_bits_every_time(contexts):
    each, runtime = contexts("llama"), torch.get_device_module(DEVICE)
    bucket = {"tokens": 1024, "seqs": 256, "query_len": 1024}
    batch, queries, _ = each.step([(0, 0, 0)], **bucket)
    each.attention.prepare(batch)
    graph = runtime.XPUGraph() if DEVICE.type == "xpu" else runtime.CUDAGraph()
    with runtime.graph(graph):
        results = [each.attention.forward(0, queries) for _ in range(8)]
    for pieces in MIXED, DECODES, [(0, 8960, 9000)], DECODES[:1]:
        step, rows, _ = each.step(pieces, **bucket)
        queries.copy_(rows)
        for field in fields(step.device):
            getattr(batch.device, field.name).copy_(getattr(step.device, field.name))
        graph.replay()
        each.check(pieces, first := results[0].clone())
        for _ in range(25):
            graph.replay()
            assert all(torch.equal(result, first) for result in results)
