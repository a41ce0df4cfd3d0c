"""The end of a step on a real GPU: the kernels at real sizes, and steps that start early."""

import json
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch

from engine.discovery import build_config, load_plugins
from engine.executor import start_executor
from engine.plugin import Ops
from engine.scheduler import Sampling, Scheduler, Sequence
from engine_triton.sampling_ops import TritonSampling
from tests.support.constraints import NoRepeats
from tests.support.logits import logit_changes
from tools.gpu_check.shapes import SHAPES

CPU, GPU = torch.device("cpu"), torch.accelerator.current_accelerator()
OPS = TritonSampling(torch.float32, GPU)
VOCABULARIES = [50257, 151936]
FILTERS = [  # Top-k, top-p, min-p.
    *[(0, 1, 0), (1, 1, 0), (50, 1, 0), (5000, 1, 0), (0, 0.9, 0), (0, 0.2, 0), (0, 1, 0.05)],
    *[(20, 0.8, 0), (5000, 0.8, 0), (40, 0.95, 0.1), (5000, 0.5, 0.01)],
]


def rows_of(vocabulary):
    """Each filter on flat and peaked rows, with and without ties, some of them mostly masked."""
    random, rows, settings = np.random.default_rng(vocabulary), [], []
    for spread in 0.3, 2, 5:
        for index, filters in enumerate(FILTERS * 2):
            row = torch.from_numpy(random.normal(0, spread, vocabulary)).float()
            row[random.random(vocabulary) < [0, 0, 0.999][index % 3]] = -torch.inf
            rows.append(row.bfloat16().float() if index % 2 else row)
            settings.append([0.8, *filters, random.random()])
    return torch.stack(rows), torch.tensor(settings)


def kept_weights(logits, temperature, top_k, top_p, min_p):
    weights = np.exp((logits.astype(np.float64) - logits.max()) / temperature)
    ranked = -np.sort(-weights)
    floor = ranked[int(top_k) - 1] if top_k else 0
    if top_p < 1:
        mass = ranked[ranked >= floor].cumsum()
        floor = ranked[np.searchsorted(mass, top_p * mass[-1])]
    return weights * (weights >= max(floor, min_p))


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_draws_fall_where_float64_puts_them(vocabulary):
    logits, settings = rows_of(vocabulary)
    tokens = OPS.sample(logits.to(GPU), settings.to(GPU)).tolist()
    for row, (*filters, uniform), token in zip(
        logits.numpy(), settings.tolist(), tokens, strict=True
    ):
        kept = kept_weights(row, *filters)
        shares = kept / kept.sum()
        end = shares[: token + 1].sum()
        assert shares[token] > 0, filters
        assert end - shares[token] - 2e-5 <= uniform <= end + 2e-5, filters


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_a_draw_does_not_depend_on_the_batch(vocabulary):
    logits, settings = (each.to(GPU) for each in rows_of(vocabulary))
    alone = [OPS.sample(x[None].clone(), s[None]) for x, s in zip(logits, settings, strict=True)]
    together = OPS.sample(logits.repeat(4, 1), settings.repeat(4, 1))
    assert together.equal(torch.cat(alone * 4))


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_greedy_rows_and_those_with_nothing_to_draw(vocabulary):
    logits, settings = rows_of(vocabulary)
    logits[0, -1], logits[1, 77], logits[2], logits[3] = torch.nan, torch.inf, -torch.inf, 0
    wanted = Ops(torch.float32, CPU).sample(logits, None).tolist()
    assert wanted[:4] == [-1, -1, -1, 0]
    settings[3:, 0] = 0
    assert OPS.sample(logits.to(GPU), None).tolist() == wanted
    assert OPS.sample(logits.to(GPU), settings.to(GPU)).tolist() == wanted


@pytest.mark.parametrize("vocabulary", VOCABULARIES)
def test_edits_and_masks_have_the_bits_of_the_hosts(vocabulary):
    logits = 5 * torch.randn(6, vocabulary, generator=torch.Generator().manual_seed(0))
    for name, arguments in logit_changes(*logits.shape).items():
        wanted = getattr(Ops(torch.float32, CPU), name)(logits, *arguments)
        there = [each.to(GPU) if torch.is_tensor(each) else each for each in arguments]
        assert getattr(OPS, name)(logits.to(GPU), *there).cpu().equal(wanted), name


def test_penalties_and_grammars_get_a_token_every_step(platform, tmp_path):
    shape = SHAPES["tiny"]
    (tmp_path / "config.json").write_text(json.dumps(shape.config()))
    settings = {"model": str(tmp_path), "platform": platform, "load_format": "dummy"}
    settings |= {"skip_tokenizer_init": True, "max_model_len": 128, "max_num_seqs": 4}
    settings |= {"max_num_batched_tokens": 16, "kv_cache_memory_bytes": 2**24}
    drawn = Sampling(max_tokens=100, temperature=0.8, top_p=0.9, seed=3)
    penalised = replace(drawn, repetition_penalty=1.3, frequency_penalty=0.4)

    def serve(capacity):
        scheduler = Scheduler(capacity, executor.submit, False, submit_early=executor.submit_early)
        seqs = [
            Sequence([5, 6, 7], sampling, constraint=NoRepeats(shape.vocabulary) if held else None)
            for sampling in (drawn, penalised)
            for held in (False, True)
        ]
        for seq in seqs:
            scheduler.add(seq)
        while scheduler.busy:
            scheduler.step()
        return scheduler.counts.steps, [seq.output_ids for seq in seqs]

    with closing(start_executor(build_config(load_plugins(), settings))) as executor:
        steps, tokens = serve(executor.capacity)
        assert (steps, tokens) == serve(replace(executor.capacity, steps_in_flight=1, kept_edits=0))
    assert (steps, len(set(map(tuple, tokens))), min(map(len, tokens))) == (100, 4, 100)
