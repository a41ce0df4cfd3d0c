"""The ops of a step's end, on every GPU platform."""

from torch import Tensor

from engine.plugin import Ops
from engine_triton.kernels import logits as kernels
from engine_triton.kernels import sampling


class TritonSampling(Ops):
    """One launch for each op, and two for `sample`. None of them waits for the device."""

    def edit_logits(self, logits: Tensor, index: Tensor, values: Tensor) -> Tensor:
        return self.edit_logits_(logits.clone(), index, values)

    def mask_logits(self, logits: Tensor, rows: Tensor, bits: Tensor) -> Tensor:
        return self.mask_logits_(logits.clone(), rows, bits)

    def edit_logits_(self, logits: Tensor, index: Tensor, values: Tensor) -> Tensor:
        kernels.edit(logits, index, values)
        return logits

    def mask_logits_(self, logits: Tensor, rows: Tensor, bits: Tensor) -> Tensor:
        kernels.mask(logits, rows, bits)
        return logits

    def edit_logits_from_(self, logits: Tensor, lists: Tensor, rows: Tensor, total: int) -> Tensor:
        kernels.edit_from(logits, lists, rows)
        return logits

    def feed_tokens_(self, ids: Tensor, sampled: Tensor) -> None:
        kernels.feed(ids, sampled)

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        return sampling.sample(logits, settings)
