import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.registry import decoder_spec, model_spec
from engine.plugin import Capacity, Config, Limits, Peaks
from engine_bench.limit import Limit, measure_limit, model_costs
from engine_bench.timing import Timing
from tests.support.models import load_reference

COUNT_OPS, COUNT_BYTES = Peaks(float("inf"), 1), Peaks(1, float("inf"))


def work(prompt, output, cached=0):
    return Timing(0, 0, prompt_tokens=prompt, cached_tokens=cached, output_tokens=output)


@pytest.fixture(scope="module")
def spec(tiny_llama):
    return decoder_spec(Checkpoint(tiny_llama).hf_config | {"tie_word_embeddings": True})


def test_operations_are_those_that_torch_counts_in_transformers(tiny_llama, spec):
    reference = load_reference(tiny_llama)
    reference.set_attn_implementation("eager")

    def count(tokens, cache=None):
        with torch.no_grad(), FlopCounterMode(display=False) as counter:
            ids = torch.ones(1, tokens, dtype=torch.long)
            cache = reference(ids, cache=cache, logits_to_keep=1).past_key_values
        return counter.get_total_flops(), cache

    prefill, cache = count(40)
    decode = sum(count(1, cache)[0] for _ in range(5))
    limit = Limit(COUNT_OPS, model_costs(spec, 0, 0))
    # transformers also spends a few on its rotary table.
    assert limit.least_seconds([work(40, 6)], prefill=False) == pytest.approx(decode, rel=1e-3)
    # Of two layers, the last need not be run in full for the prompt.
    assert prefill / 2 < limit.least_seconds([work(40, 1)]) < prefill * 0.6


def test_requests_that_run_together_read_the_weights_once(spec):
    limit = Limit(COUNT_BYTES, model_costs(spec, weight_bytes=1000, kv_bytes=2))
    requests = [work(10, 3)] * 4
    kv = 4 * (10 + 11) * 2
    assert limit.least_seconds(requests) == 3 * 1000 + kv
    assert limit.least_seconds(requests, concurrency=1) == 12 * 1000 + kv
    assert limit.least_seconds(requests, prefill=False) == 2 * 1000 + kv


def test_cached_tokens_are_no_work(spec):
    limit = Limit(COUNT_OPS, model_costs(spec, 0, 0))
    assert limit.least_seconds([work(65, 1, 64)]) == limit.least_seconds(
        [work(64, 2)], prefill=False
    )


def test_a_separate_embedding_table_is_not_read(tiny_llama):
    sizes = {n: p.nbytes for n, p in load_reference(tiny_llama).named_parameters() if p.dim() == 2}
    costs = model_costs(model_spec(Checkpoint(tiny_llama)), sum(sizes.values()), 0)
    assert costs.step_bytes == sum(sizes.values()) - sizes["model.embed_tokens.weight"]


@pytest.mark.parametrize(("bits", "peak"), [(4.8, "int4"), (8.5, "int8"), (16, None)])
def test_weights_that_are_stored_quantised_get_the_integer_peak(
    tiny_llama, monkeypatch, bits, peak
):
    weights = sum(p.numel() for p in load_reference(tiny_llama).parameters() if p.dim() == 2)
    capacity = Capacity(Limits(1, 1, 1, 1), 1, 1, int(weights * bits / 8), 1, 1, {})
    monkeypatch.setattr("engine_bench.limit.measure_peaks", lambda config: config.quantization)
    assert measure_limit(Config(str(tiny_llama)), capacity).peaks == peak


def test_reading_and_multiplying_may_overlap(spec):
    costs, requests = model_costs(spec, 10**6, 100), [work(50, 20)]
    apart = [Limit(peaks, costs).least_seconds(requests) for peaks in (COUNT_OPS, COUNT_BYTES)]
    assert Limit(Peaks(1, 1), costs).least_seconds(requests) == max(apart)
