"""A short run of an attention backend against the plain formula, so that none is taken on trust."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from engine.plugin import Attention, AttentionBackend, AttentionSpec, Device, Limits, StepPlan
from engine.worker.buffers import Addressing, StepBuffers

# The largest error allowed, for inputs of unit variance. A wrong mask or layout gives about 1.
_TOLERANCE = {"float32": 0.01, "float16": 0.02, "bfloat16": 0.06, "fp8": 0.5}
_STATE_BLOCK = 16  # A recurrent layer takes any block size, and is slow to check on long ones.

# What a sequence's rows should give, and how to ask a backend for it. Rows are [tokens, width].
_Case = tuple[int, Callable[[Tensor], Tensor], Callable[[Attention, Tensor], Tensor]]


def trial_failure(backend: AttentionBackend, spec: AttentionSpec, device: Device) -> str | None:
    """Run a prefill, a mixed step and a decode over shuffled blocks. Say what was wrong, if any."""
    spec = replace(
        spec, num_layers=1, block_size=_STATE_BLOCK if spec.recurrent else spec.block_size
    )
    attention = backend.create(spec, device)
    block = attention.block_size
    if spec.block_size not in (None, block):
        return f"its block size is {block}, not {spec.block_size}"
    # A real model's limits lie far beyond the trial's few tokens and small scores.
    limits_met = replace(
        spec,
        window=spec.window and min(spec.window, block // 2 + 1),
        chunk=spec.chunk and min(spec.chunk, block),
        soft_cap=spec.soft_cap and min(spec.soft_cap, 1.0),
    )
    if spec.kind == "compressor":  # Its window is whole groups.
        limits_met = replace(spec, window=min(spec.window or 0, 3 * spec.num_heads))
    if limits_met != spec and not backend.refusal(limits_met, device):
        spec, attention = limits_met, backend.create(limits_met, device)
        block = attention.block_size
    allocate_blocks(attention, device, 4)
    tables = np.array([[3, 1], [0, 2]], np.int32)
    crossing = block + min(3, block - 2) if block > 2 else 1  # Room is left for two more tokens.
    steps = [[crossing], [1, min(5, 2 * block - 1)], [1, 1]][: 3 if block > 1 else 2]
    if spec.kind == "encoder":
        steps = [[crossing, min(5, 2 * block)]]
    limits, extras = Limits(2 * block + 8, 2, 1, 2 * block), ["lookahead"] * spec.lookahead
    buffers = StepBuffers(device, limits, [Addressing(block)], extras)

    cases = {"compressor": _compressor, "conv": _conv, "ssm": _ssm, "delta": _delta}
    width, formula, run = cases.get(spec.kind, _attention)(spec, device)
    dtype = torch.float32 if spec.kind == "ssm" else device.ops(spec.dtype).dtype
    whole = torch.randn(2, 2 * block, width, generator=torch.Generator().manual_seed(0)).to(dtype)
    lens = np.zeros(2, np.int32)
    for counts in steps:
        seqs = len(counts)
        lens[:seqs] += counts
        starts = np.cumsum([0, *counts], dtype=np.int32)
        ids = np.zeros(starts[-1], np.int32)
        plan = StepPlan(ids, starts, lens[:seqs], (tables[:seqs],), ids[:0])
        attention.prepare(buffers.view(buffers.fill(plan)).batch)
        so_far = [(whole[i, : lens[i]], count) for i, count in enumerate(counts)]
        new = torch.cat([rows[-count:] for rows, count in so_far]).to(device.torch_device)
        result = torch.from_numpy(device.fetch(run(attention, new).float()).result())
        right = torch.cat([formula(rows.float())[-count:] for rows, count in so_far])
        error = (result - right).where(result != right, 0).abs().max().item()
        if not error <= _TOLERANCE[spec.kv_dtype]:
            return f"its trial run differs from the reference by {error:.3g}"
    return None


def allocate_blocks(attention: Attention, device: Device, blocks: int) -> None:
    """A cache for it alone. Shared pages get room on both sides, as if others used them too."""
    if attention.spec.shared_pages:
        stride = (attention.block_bytes // 256 + 2) * 256
        pages = device.pages(blocks * stride).view(blocks, -1)
        attention.share(pages[:, 256 : 256 + attention.block_bytes])
    else:
        attention.allocate(blocks)


def _attention(spec: AttentionSpec, device: Device) -> _Case:
    heads = [spec.num_heads, spec.num_kv_heads, spec.num_kv_heads]
    sinks = torch.linspace(-1, 3, spec.num_heads) if spec.sinks else None
    places = torch.arange(spec.num_heads * (2 * (spec.bias_reach or 0) + 1))
    bias = places.view(spec.num_heads, -1).sin()
    # Scores get a variance of 1, whatever the model's scale, so that one tolerance fits all.
    gain, every = spec.head_size**-0.5 / spec.scale, spec.compression
    group = every * spec.selected_group  # The tokens that one selected number stands for.

    def split(rows: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        q, k, v = rows.unflatten(1, (-1, spec.head_size)).split(heads, dim=1)
        return q * gain, k, k if spec.kind in ("mla", "indexer") else v

    def formula(rows: Tensor) -> Tensor:
        q, k, v = (x.repeat_interleave(heads[0] // x.shape[1], dim=1) for x in split(rows))
        keys = torch.arange(len(rows))
        own = keys[:, None]
        if spec.kind == "indexer":  # Rounding would reorder near ties, so all weights are zero.
            ranks = torch.arange(spec.top_k or 0)
            return ranks.where(ranks < (own + 1) // every, -1).float()
        visible = (keys <= own) | (spec.kind == "encoder")
        visible &= ((keys - own).abs() < (spec.window or len(rows))) & ((keys + 1) % every == 0)
        visible &= (keys // group < (spec.top_k or len(rows))) | (
            keys >= (own + 1) // group * group
        )
        visible &= keys // (spec.chunk or len(rows)) == own // (spec.chunk or len(rows))
        scores = torch.einsum("qhd,khd->qhk", q, k) * spec.scale
        if reach := spec.bias_reach:
            scores += bias[:, (keys - own).clamp(-reach, reach) + reach].transpose(0, 1)
        scores = spec.soft_cap * (scores / spec.soft_cap).tanh() if spec.soft_cap else scores
        scores = scores.masked_fill(~visible[:, None], -torch.inf)
        total = scores.logsumexp(dim=2, keepdim=True)
        total = total if sinks is None else total.logaddexp(sinks[:, None])
        weights = (scores - total).exp().where(visible[:, None], 0)
        mixed = torch.einsum("qhk,khd->qhd", weights, v[..., : spec.value_size])
        return torch.cat([mixed, total], dim=2) if spec.partial else mixed

    def run(attention: Attention, rows: Tensor) -> Tensor:
        q, k, v = split(rows)
        attention.write(0, k, v)
        if spec.kind == "indexer":
            return attention.select(0, q, q.new_zeros(q.shape[:2]))
        if spec.bias_reach:
            return attention.forward_with_bias(0, q, bias.to(q.device))
        host, extras = attention.batch.host, {} if sinks is None else {"sinks": sinks}
        if spec.top_k:
            counts = np.diff(host.query_starts)
            own = np.arange(len(q)) + (host.seq_lens - host.query_starts[1:]).repeat(counts)
            ranks = np.arange(spec.top_k, dtype=np.int32)
            seen = ranks < (own[:, None] + 1) // group
            extras["selected"] = torch.from_numpy(np.where(seen, ranks, -1))
        return attention.forward(0, q, **{name: x.to(q.device) for name, x in extras.items()})

    return sum(heads) * spec.head_size, formula, run


def _compressor(spec: AttentionSpec, device: Device) -> _Case:
    heads, window = spec.num_heads, spec.window or 0
    group = window // heads

    def split(rows: Tensor) -> tuple[Tensor, ...]:
        return rows.view(len(rows), 2, heads, -1).unbind(1)

    def formula(rows: Tensor) -> Tensor:
        result = torch.zeros(len(rows), spec.head_size)
        for end in range(group, len(rows) + 1, group):
            at = torch.arange(max(end - window, 0), end)
            scores, values = (x[at, (at - end + window) // group] for x in split(rows))
            result[end - 1] = (scores.softmax(dim=0) * values).sum(dim=0)
        return result

    return 2 * heads * spec.head_size, formula, lambda a, rows: a.compress(0, *split(rows))


def _conv(spec: AttentionSpec, device: Device) -> _Case:
    width = (spec.state_size or 0) + 1
    taps = torch.rand(width, spec.head_size, generator=torch.Generator().manual_seed(1)) / width

    def formula(rows: Tensor) -> Tensor:
        padded = torch.nn.functional.pad(rows, (0, 0, width - 1, 0))
        return (padded.unfold(0, width, 1) * taps.T).sum(dim=2)

    return spec.head_size, formula, lambda a, rows: a.convolve(0, rows, taps.to(rows.device))


def _ssm(spec: AttentionSpec, device: Device) -> _Case:
    heads, groups, size = spec.num_heads, spec.num_kv_heads, spec.state_size or 0
    widths = [heads * spec.head_size, heads, groups * size, groups * size]

    def split(rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
        x, decay, b, c = rows.split(widths, dim=1)
        b, c = (each.unflatten(1, (groups, size)) for each in (b, c))
        return x.unflatten(1, (heads, -1)), decay.sigmoid(), b, c * size**-0.5

    def formula(rows: Tensor) -> Tensor:
        x, decay, b, c = split(rows)
        overlap = torch.einsum("qgs,kgs->gqk", c, b).repeat_interleave(heads // groups, dim=0)
        logs = decay.log().cumsum(dim=0).T
        return torch.einsum(
            "hqk,khd->qhd", (overlap * (logs[..., None] - logs[:, None]).exp()).tril(), x
        )

    return sum(widths), formula, lambda attention, rows: attention.scan(0, *split(rows))


def _delta(spec: AttentionSpec, device: Device) -> _Case:
    heads, groups, size = spec.num_heads, spec.num_kv_heads, spec.state_size or 0
    widths = [groups * size, groups * size, heads * spec.head_size, heads, heads]

    def split(rows: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor]:
        q, k, v, decay, strengths = rows.split(widths, dim=1)
        q, k = (each.unflatten(1, (groups, size)) for each in (q, k))
        logs = decay.float().abs()[..., None] * -0.1
        return q, k, v.unflatten(1, (heads, -1)), logs, strengths.float().sigmoid()

    def formula(rows: Tensor) -> Tensor:
        """With no state: what the tokens write is the solution of a triangular system."""
        q, k, v, logs, strengths = (each.transpose(0, 1) for each in split(rows))
        q, k = (x / x.norm(dim=2, keepdim=True) for x in (q, k))
        q, k = (x.repeat_interleave(heads // groups, dim=0) for x in (q, k))
        decay, strengths = (logs.cumsum(1) - logs.cumsum(1).mT).exp().tril(), strengths[..., None]
        written: Tensor = torch.linalg.solve_triangular(
            strengths * decay * (k @ k.mT), strengths * v, upper=False, unitriangular=True
        )
        return torch.matmul(decay * (q @ k.mT), written).transpose(0, 1).mul(size**0.5)

    # Results are of the order of 1 / size, and the tolerance is for those of 1.
    return sum(widths), formula, lambda a, rows: a.delta_rule(0, *split(rows)).float() * size
