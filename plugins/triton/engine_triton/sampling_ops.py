"""The ops of a step's end, on every GPU platform."""

from torch import Tensor

from engine.plugin import Ops
from engine_triton.kernels import logits as kernels
from engine_triton.kernels import sampling


class TritonSampling(Ops):
    """One launch for each op, and two for `sample`. None of them waits for the device."""

    def edit_logits(self, logits: Tensor, index: Tensor, values: Tensor) -> Tensor:
        kernels.edit(logits, index, values)
        return logits

    def mask_logits(self, logits: Tensor, rows: Tensor, bits: Tensor) -> Tensor:
        kernels.mask(logits, rows, bits)
        return logits

    def edit_logits_from(self, logits: Tensor, lists: Tensor, rows: Tensor, total: int) -> Tensor:
        kernels.edit_from(logits, lists, rows)
        return logits

    def feed_tokens(self, ids: Tensor, sampled: Tensor) -> Tensor:
        kernels.feed(ids, sampled)
        return ids

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        return sampling.sample(logits, settings)
