"""The plain paged KV cache that the GPU backends share."""

import math
from collections.abc import Callable, Sequence
from functools import cached_property

import torch
from numpy import ndarray
from torch import Tensor

from engine.plugin import Attention, AttentionSpec, Batch, Device, Layout, page_view
from engine_attention import hardware
from engine_attention.cache_kernel import write_pages
from engine_attention.tuning import tuner_of

Part = tuple[slice | Tensor, Batch]
"""Some of a step's rows, as `SubBatch.upload` gives them."""


class PagedAttention(Attention):
    """Attention over blocks that hold keys and values as they are, so any kernel may write them.

    Core scales what goes into an fp8 cache; values past its range saturate. Cached values are
    finite, so a kernel may read stale slots if it masks their scores; but not with `shared_pages`,
    nor where keys serve as values.
    """

    layout: Layout = "NHD"
    block_size = 16

    def __init__(self, spec: AttentionSpec, device: Device) -> None:
        self.spec = spec
        self.device = device
        self.gpu = hardware.identify(device.torch_device)
        self.tuner = tuner_of(device)
        kv_dtype = self.gpu.fp8 if spec.kv_dtype == "fp8" else getattr(torch, spec.kv_dtype)
        assert kv_dtype is not None, "a backend refuses fp8 where the device has none"
        self.kv_dtype: torch.dtype = kv_dtype
        self.block_size = spec.block_size or self.block_size * spec.compression
        self.block_keys = self.block_size // spec.compression
        self.keys_only = spec.kind in ("mla", "indexer")
        self.pieces = spec.num_layers * (1 if self.keys_only else 2)
        elements = self.pieces * self.block_keys * spec.num_kv_heads * spec.head_size
        self.block_bytes = elements * kv_dtype.itemsize

    @cached_property
    def counters(self) -> Tensor:
        """Zeros, by which a kernel's programs tell each other what is done. It leaves them so."""
        return torch.zeros(2**14, dtype=torch.int32, device=self.device.torch_device)

    def allocate(self, num_blocks: int) -> None:
        self._adopt([])  # The old cache must go before the new one can fit.
        # Each layer's keys are one run of memory, which some kernels insist on.
        shape, where = (num_blocks, self.block_bytes // self.pieces), self.device.torch_device
        limit = self.device.largest_allocation
        most = max(limit // math.prod(shape), 1) if limit else self.pieces
        counts = [min(most, self.pieces - first) for first in range(0, self.pieces, most)]
        tensors = (torch.zeros(count, *shape, dtype=torch.uint8, device=where) for count in counts)
        self._adopt([planes.transpose(0, 1) for planes in tensors])

    def share(self, memory: Tensor) -> None:
        self._adopt([memory.unflatten(1, (self.pieces, -1))])

    def read_blocks(self, blocks: ndarray) -> Tensor:
        index = self.integers(blocks)
        read = [tensor[index].flatten(1) for tensor in self._tensors]
        return (torch.cat(read, dim=1) if len(read) > 1 else read[0]).cpu()

    def write_blocks(self, blocks: ndarray, data: Tensor) -> None:
        index, counts = self.integers(blocks), [tensor.shape[1] for tensor in self._tensors]
        arrived = data.to(self.device.torch_device).unflatten(1, (self.pieces, -1))
        for tensor, planes in zip(self._tensors, arrived.split(counts, dim=1), strict=True):
            tensor[index] = planes

    def zero_blocks(self, blocks: Tensor) -> None:
        for tensor in self._tensors:
            tensor.index_fill_(0, blocks.long(), 0)

    def pages(self, layer: int) -> tuple[Tensor, Tensor]:
        """A layer's keys and values, each [blocks, block_keys, kv_heads, head_size].

        They have the same strides, which express the layout; the last is 1.
        """
        if self.keys_only:
            return self._pages[layer], self._pages[layer]
        return self._pages[2 * layer], self._pages[2 * layer + 1]

    def write(self, layer: int, keys: Tensor, values: Tensor) -> None:
        stored = None if self.keys_only else values
        slots = self.batch.device.slots
        write_pages(keys, stored, slots, *self.pages(layer), self.spec.compression)

    def integers(self, array: ndarray) -> Tensor:
        """An int32 copy on the device, made without waiting for it."""
        tensor = torch.empty(array.shape, dtype=torch.int32, device=self.device.torch_device)
        self.device.upload(array.astype("int32"), tensor)
        return tensor

    def _adopt(self, tensors: list[Tensor]) -> None:
        """Each is uint8 [blocks, planes, bytes]. A plane is one layer's keys, or its values."""
        self._tensors = tensors
        shape = self.block_keys, self.spec.num_kv_heads
        planes = (plane.view(self.kv_dtype) for tensor in tensors for plane in tensor.unbind(1))
        self._pages = [page_view(plane, self.layout, *shape) for plane in planes]


def in_parts(
    parts: Sequence[Part], run: Callable[..., Tensor], row_shape: Sequence[int], *inputs: Tensor
) -> Tensor:
    """Call `run(batch, *inputs)` on each part's rows, and put the results in the step's order."""
    out, tokens = None, len(inputs[0])
    for rows, batch in parts:
        if batch.bucket.tokens == tokens:
            return run(batch, *inputs)
        result = run(batch, *(each[rows] for each in inputs))
        out = result.new_empty(tokens, *row_shape) if out is None else out
        out[rows] = result
    assert out is not None, "even a step of padding alone has a part"
    return out


def is_decode(batch: Batch) -> bool:
    """Whether row i is sequence i, as in the buckets that graphs are captured for."""
    return batch.bucket.query_len == 1 and batch.bucket.tokens == batch.bucket.seqs
