"""Whether a model fits, and how large its KV cache is."""

from bisect import bisect_right
from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np

from engine.plugin import Config, EngineError, Limits, StepPlan
from engine.plugin.plan import most_blocks
from engine.worker.kv_cache import KvCache
from engine.worker.peers import Peers
from engine.worker.setup import Setup


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} bytes"


def shortfall(config: Config, setup: Setup, free: int) -> str | None:
    """Why the weights and the least cache that was asked for do not fit in `free` bytes."""
    least = _pages_for(setup.cache, config.max_model_len or 1) * setup.cache.page_bytes
    cache = config.kv_cache_memory_bytes or least
    models = (built.parts for built in setup.models)
    tables = sum(
        each.position_bytes * parts.context for parts in models for each in parts.constants
    )
    if setup.weight_bytes + tables + cache <= free:
        return None
    fixes = ["free some memory", "use a smaller model"]
    if narrower := [q for q in setup.ops.quantizations if setup.format not in (q, "int4")]:
        fixes.append(f"use --quantization {narrower[0]}")
    if setup.weight_bytes < free:
        fixed = config.kv_cache_memory_bytes and setup.weight_bytes + tables < free
        fixes.append("lower --kv-cache-memory-bytes" if fixed else "lower --max-model-len")
    return (
        f"The model needs {size(setup.weight_bytes)} for weights, {size(tables)} for its tables of "
        f"positions and {size(cache)} for its KV cache, but only {size(free)} of memory is free. "
        f"To make it fit, {', or '.join(fixes)}."
    )


def size_cache(
    config: Config,
    peers: Peers,
    cache: KvCache,
    limits: Limits,
    run_eagerly: Callable[[StepPlan], None],
) -> tuple[int, Limits]:
    """The number of KV pages, and the limits with a context that they can hold."""

    def rehearse() -> None:
        cache.allocate(1)  # Every table points at it: the results are thrown away.
        run_eagerly(_largest_plan(limits, cache))

    budget = config.kv_cache_memory_bytes or max(peers.cache_budget(rehearse), 0)
    pages, lengths = peers.least(budget // cache.page_bytes), range(1, limits.max_model_len + 1)
    if limits.whole_prompts:  # Nothing outlives a step, and at most two are in flight.
        pages = min(pages, 2 * (_pages_for(cache, limits.max_tokens) + 2 * limits.max_seqs))
    tokens = bisect_right(lengths, pages, key=partial(_pages_for, cache))
    if tokens < (needed := config.max_model_len or 2):
        least = _pages_for(cache, needed) * cache.page_bytes
        shorter = ", or lower --max-model-len" if tokens else ""
        raise EngineError(
            f"A KV cache of {size(budget)} holds {tokens:,} tokens, too few for one request"
            + (f" of {needed:,}" if config.max_model_len else "")
            + f". Set --kv-cache-memory-bytes to at least {least}{shorter}."
        )
    return pages, replace(limits, max_model_len=tokens)


def describe_cache(setup: Setup, pages: int, widest: Limits, limits: Limits) -> str:
    cache, context = setup.cache, setup.limits.max_model_len
    held = f"{pages * cache.page_tokens:,} tokens of {cache.groups[0].choice.spec.kv_dtype}"
    if len(cache.tables) > 1 or cache.tables[0].recurrent:
        held = f"{pages:,} blocks of {cache.page_tokens} tokens for {len(cache.tables)} tables"
    text = f"{held} in {size(pages * cache.page_bytes)}; context {limits.max_model_len:,}"
    if limits.max_model_len < widest.max_model_len:
        return f"{text}, cut from {widest.max_model_len:,} to fit (see --kv-cache-memory-bytes)"
    if limits.max_model_len < context:
        return f"{text}, cut from {context:,} by the platform (see --max-model-len)"
    return text


def _pages_for(cache: KvCache, length: int) -> int:
    return sum(most_blocks(table, length, cache.page_tokens) for table in cache.tables)


def _largest_plan(limits: Limits, cache: KvCache) -> StepPlan:
    """As many tokens and sampled rows as a step may have, in as few sequences as hold them."""
    length = min(limits.max_tokens, limits.max_model_len)
    seqs = min(-(-limits.max_tokens // length), limits.max_seqs)
    starts = (np.arange(seqs + 1, dtype=np.int32) * length).clip(max=limits.max_tokens)
    tables = (np.zeros((seqs, -(-length // cache.page_tokens)), np.int32),) * len(cache.tables)
    rows = np.zeros(limits.max_logit_rows, np.int32)
    sampling = np.tile(np.array([1, 50, 0.9, 0, 0.5], np.float32), (len(rows), 1))
    ids = np.zeros(starts[-1], np.int32)
    return StepPlan(ids, starts, np.diff(starts), tables, rows, sampling, num_logprobs=1)
