"""The persistent buffers that a step reads. One upload usually fills them all."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from numpy import ndarray
from torch import Tensor

from engine.models.builder.shard import Share
from engine.plugin import Batch, BatchArrays, Bucket, Device, Limits, StepPlan
from engine.worker.guess_layout import Layout, with_guesses_apart

_ALIGNMENT = 32  # int32 words: device compilers specialise on the alignment of pointers
_MOST_UNUSED = 1 << 15  # int32 words of block table that cost less to send than a second upload


@dataclass(frozen=True)
class Addressing:
    """How an attention finds its blocks in a plan."""

    block_size: int
    table: int = 0
    split: int = 1
    """How many of its blocks one of the plan's holds."""
    context: Share = Share()
    """Workers take a sequence's blocks in turns."""
    logit_rows: bool = False
    """Its queries are the logit rows, each of which it sees as a sequence of one new token."""
    lookahead: bool = True
    """It is given `BatchArrays.lookahead`, if the model has that."""
    recurrent: bool = False

    def blocks(self, pages: ndarray, count: int) -> ndarray:
        """The first `count` columns of its own table."""
        if self.split == self.context.size == 1:
            return pages[:, :count]
        turns, holders = np.divmod(np.arange(count, dtype=np.int32), self.context.size)
        blocks = pages[:, turns // self.split] * self.split + turns % self.split
        return np.where(holders == self.context.rank, blocks, -1)


@dataclass(frozen=True)
class BucketView:
    """The buffers, cut to one bucket."""

    inputs: dict[str, Tensor]
    batches: tuple[Batch, ...]
    """One for each addressing."""

    @property
    def batch(self) -> Batch:
        """The first, which has the step's own bucket and counts."""
        return self.batches[0]


def uploaded(device: Device, array: ndarray) -> Tensor:
    """A copy on the device, for an array that only some steps have."""
    dtype = getattr(torch, array.dtype.name)
    tensor = torch.empty(array.shape, dtype=dtype, device=device.torch_device)
    device.upload(array, tensor)
    return tensor


class StepBuffers:
    def __init__(
        self,
        device: Device,
        limits: Limits,
        addressings: Sequence[Addressing],
        token_inputs: Collection[str] = (),
    ) -> None:
        """`token_inputs` names the arrays to take from `StepPlan.token_inputs`."""
        tokens, rows = limits.max_tokens, limits.max_logit_rows
        self._extras = tuple(token_inputs)
        self._per_token = ("token_ids", "positions", *token_inputs)
        sizes = dict.fromkeys(self._per_token, tokens) | {"logit_rows": rows, "sampling": rows * 5}
        first, *others = addressings
        self._first = _BatchBuffers(device, limits, first, sizes)
        self._layouts = [self._first, *(_BatchBuffers(device, limits, each, {}) for each in others)]
        self._host, self._device = self._first.host, self._first.device
        self._host["sampling"] = self._host["sampling"].view(np.float32).reshape(rows, 5)
        self.sampling = self._device["sampling"].view(torch.float32).view(rows, 5)
        self._indices = np.arange(max(tokens, limits.max_seqs, rows + 1), dtype=np.int32)

    def view(self, bucket: Bucket) -> BucketView:
        inputs = {name: self._device[name][: bucket.tokens] for name in self._per_token}
        inputs["logit_rows"] = self._device["logit_rows"][: bucket.logit_rows]
        lookahead = None
        if "lookahead" in inputs:
            lookahead = inputs.pop("lookahead"), self._host["lookahead"][: bucket.tokens]
        return BucketView(inputs, tuple(each.view(bucket, lookahead) for each in self._layouts))

    def fill(self, plan: StepPlan) -> Bucket:
        """Write a plan, with padding behind it, and return the least bucket that would hold it."""
        host, starts, lens, indices = self._host, plan.query_starts, plan.seq_lens, self._indices
        tokens, seqs, rows = len(plan.token_ids), len(lens), len(plan.logit_rows)
        if tokens == seqs:
            query_len, owners, positions = 1, indices[:seqs], lens - 1
        else:
            query_lens = starts[1:] - starts[:-1]
            query_len, owners = int(query_lens.max()), indices[:seqs].repeat(query_lens)
            positions = indices[:tokens] + (lens - starts[1:])[owners]

        old_tokens, _, old_rows = host["counts"].tolist()
        if tokens < old_tokens:
            for name in self._per_token:
                host[name][tokens:old_tokens] = 0
        host["logit_rows"][rows:old_rows] = 0
        host["token_ids"][:tokens] = plan.token_ids
        host["positions"][:tokens] = positions
        host["logit_rows"][:rows] = plan.logit_rows
        for name in self._extras:
            host[name][:tokens] = plan.token_inputs.get(name, 0)
        if plan.sampling is not None:
            host["sampling"][:rows] = plan.sampling

        context = max(lens.tolist())
        for layout in self._layouts:
            addressing = layout.addressing
            pages = plan.block_tables[addressing.table]
            tables = addressing.blocks(pages, -(-context // addressing.block_size))
            if addressing.logit_rows:
                at, tables = positions[plan.logit_rows], tables[owners[plan.logit_rows]]
                layout.fill(indices[: rows + 1], at + 1, indices[:rows], at, tables, rows)
            elif addressing.recurrent and (states := plan.guess_states) is not None:
                whole = Layout(starts, lens, owners, positions, tables)
                guesses, spares = states[:, 0], states[:, 1 + addressing.table]
                layout.fill(
                    *with_guesses_apart(whole, guesses, spares, addressing.block_size), rows
                )
                seqs = len(lens) + len(guesses)
            else:
                layout.fill(starts, lens, owners, positions, tables, rows)
        return Bucket(tokens, seqs, max(rows, 1), query_len, context)


class _BatchBuffers:
    """One addressing's arrays, and any others, in one host array and one device tensor."""

    def __init__(
        self, device: Device, limits: Limits, addressing: Addressing, others: Mapping[str, int]
    ) -> None:
        self.addressing = addressing
        self._limits = limits
        if addressing.logit_rows:
            rows = limits.max_logit_rows
            self._limits = replace(limits, max_tokens=rows, max_seqs=rows)
        self._upload = device.upload
        self._table_width = self._blocks_for(limits.max_model_len)
        largest = self._own(Bucket.largest(limits))
        sizes = {
            "counts": 3,
            **others,
            "slots": largest.tokens,
            "query_starts": largest.seqs + 1,
            "seq_lens": largest.seqs,
            "block_tables": largest.seqs * self._table_width,  # Last: only live rows are uploaded.
        }
        spans, end = {}, 0
        for name, size in sizes.items():
            start = -(-end // _ALIGNMENT) * _ALIGNMENT
            spans[name], end = slice(start, start + size), start + size
        self._tables_start = spans["block_tables"].start
        self._all_host = np.zeros(end, np.int32)
        self._all_device = torch.zeros(end, dtype=torch.int32, device=device.torch_device)
        self.host: dict[str, ndarray] = {name: self._all_host[span] for name, span in spans.items()}
        self.device = {name: self._all_device[span] for name, span in spans.items()}
        self.host["block_tables"] = self.host["block_tables"].reshape(largest.seqs, -1)
        self.device["block_tables"] = self.device["block_tables"].view(largest.seqs, -1)
        self._uploads: dict[int, tuple[ndarray, Tensor]] = {}
        self.host["slots"][:] = -1
        self._upload(self._all_host, self._all_device)

    def view(self, bucket: Bucket, lookahead: tuple[Tensor, ndarray] | None) -> Batch:
        def cut(arrays: dict[str, Any], lookahead: Any) -> BatchArrays[Any]:
            return BatchArrays(
                counts=arrays["counts"],
                query_starts=arrays["query_starts"][: bucket.seqs + 1],
                seq_lens=arrays["seq_lens"][: bucket.seqs],
                slots=arrays["slots"][: bucket.tokens],
                block_tables=arrays["block_tables"][: bucket.seqs, :blocks],
                lookahead=lookahead,
            )

        bucket, blocks = self._own(bucket), self._blocks_for(bucket.context)
        on_device, on_host = lookahead if lookahead and self.addressing.lookahead else (None, None)
        return Batch(bucket, cut(self.device, on_device), cut(self.host, on_host), self._limits)

    def fill(
        self,
        starts: ndarray,
        lens: ndarray,
        owners: ndarray,
        positions: ndarray,
        tables: ndarray,
        rows: int,
    ) -> None:
        """`owners` and `positions` give each token's sequence, and its place in that."""
        host, size, tokens, seqs = self.host, self.addressing.block_size, len(owners), len(lens)
        old_tokens, old_seqs, _ = host["counts"].tolist()
        host["slots"][tokens:old_tokens] = -1
        host["seq_lens"][seqs:old_seqs] = 0
        host["query_starts"][seqs + 1 :] = tokens
        blocks, offsets = np.divmod(positions, size)
        host["counts"][:] = tokens, seqs, rows
        np.maximum(tables[owners, blocks] * size + offsets, -1, out=host["slots"][:tokens])
        host["query_starts"][: seqs + 1] = starts
        host["seq_lens"][:seqs] = lens
        host["block_tables"][:seqs, : tables.shape[1]] = tables
        self._send(tables)

    def _send(self, tables: ndarray) -> None:
        seqs, width = tables.shape
        # Rows are as wide as the longest context. Where most of that is unused, they go apart.
        apart = seqs * (self._table_width - width) > _MOST_UNUSED
        end = self._tables_start + (0 if apart else seqs * self._table_width)
        if end not in self._uploads:
            self._uploads[end] = self._all_host[:end], self._all_device[:end]
        self._upload(*self._uploads[end])
        if apart:
            packed = self._all_device.new_empty(seqs, width)
            self._upload(np.ascontiguousarray(tables), packed)
            self.device["block_tables"][:seqs, :width].copy_(packed)

    def _own(self, bucket: Bucket) -> Bucket:
        rows = bucket.logit_rows
        return Bucket(rows, rows, rows, 1, bucket.context) if self.addressing.logit_rows else bucket

    def _blocks_for(self, tokens: int) -> int:
        least = 2 if self.addressing.recurrent else 0  # For a guess.
        return max(-(-tokens // self.addressing.block_size), least)
