"""Driving an executor with hand-made plans, with no scheduler."""

import numpy as np

from engine.discovery import build_config, load_plugins
from engine.executor import start_executor
from engine.plugin import StepPlan


def start(model, **settings):
    defaults = {"model": str(model), "platform": "cpu", "skip_tokenizer_init": True}
    return start_executor(build_config(load_plugins(), defaults | settings))


def score(executor, sequences, chunk, top=0, token_inputs=None):
    """Feed the sequences side by side, `chunk` tokens of each a step.

    Returns, for each, the logprob of every token after its first. `token_inputs` has, by name, an
    array for each sequence.
    """
    width = -(-max(map(len, sequences)) // executor.capacity.block_size)
    tables = np.random.default_rng(0).permutation(len(sequences) * width).astype(np.int32)
    tables = tables.reshape(len(sequences), width)
    scores = [[] for _ in sequences]
    for begin in range(0, max(map(len, sequences)) - 1, chunk):
        live = [i for i, tokens in enumerate(sequences) if len(tokens) - 1 > begin]
        pieces = [sequences[i][:-1][begin : begin + chunk] for i in live]
        counts = np.array([len(piece) for piece in pieces], np.int32)
        starts = np.cumsum([0, *counts], dtype=np.int32)
        targets = [sequences[i][begin + 1 : begin + chunk + 1] for i in live]
        plan = StepPlan(
            token_ids=np.concatenate(pieces, dtype=np.int32),
            query_starts=starts,
            seq_lens=counts + begin,
            block_tables=(tables[live],),
            logit_rows=np.arange(starts[-1], dtype=np.int32),
            targets=np.concatenate(targets, dtype=np.int32),
            num_logprobs=top,
            token_inputs={
                name: np.concatenate([arrays[i][:-1][begin : begin + chunk] for i in live])
                for name, arrays in (token_inputs or {}).items()
            },
        )
        logprobs = executor.submit(plan).result().logprobs
        for i, piece in zip(live, np.split(logprobs, starts[1:-1]), strict=True):
            scores[i].extend(piece)
    return [np.array(values) for values in scores]
