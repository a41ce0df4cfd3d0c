"""The CPU's ops. Activations are float32 whatever the weights are."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from engine.plugin import (
    Blocks,
    Call,
    LoweredOps,
    Minifloats,
    Ops,
    Quantized,
    Recording,
    Weight,
    WeightFormat,
)
from engine_cpu import stored, weights
from engine_cpu.arena import Arena, heap_bytes
from engine_cpu.coverage import KERNEL_OPS, has_kernel, is_view
from engine_cpu.fusion import rewrite
from engine_cpu.kernels import ABSENT, Kernels, regular, rows_of
from engine_cpu.pages import Slabs
from engine_cpu.replay import Replay

_NO_COUNTS = torch.empty(0)


class CpuOps(LoweredOps):
    """An eager op runs the way a step does: as a recording, of that one call."""

    quantizations = ("int8", "int4")
    int5_block = weights.LARGE_BLOCK
    stored_kinds = stored.KINDS
    mixed_stacks = True

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(torch.float32, torch.device("cpu"))
        self._kernels = kernels
        self._slabs = Slabs()

    def pack(self, matrix: Tensor, format: WeightFormat) -> Weight:
        return weights.pack(self._kernels, self._slabs, matrix, format)

    def pack_quantized(self, matrix: Quantized) -> Weight | None:
        return weights.pack_quantized(self._kernels, self._slabs, matrix)

    def pack_stored(self, pieces: Sequence[Blocks | Minifloats]) -> Weight:
        return stored.pack_stored(self._kernels, self._slabs, pieces)

    def native(self) -> frozenset[str]:
        return super().native() | KERNEL_OPS | {"moe", "add_rms_norm_linear", "gated_act_linear"}

    def accepts(self, call: Call) -> bool:
        return has_kernel(call) or is_view(call)

    def evaluate(self, recording: Recording) -> Sequence[Tensor]:
        replay = Replay(self._kernels, self, rewrite(recording), {}, Arena(heap_bytes, _NO_COUNTS))
        replay.run()
        return replay.outputs

    narrow, reshape, cast = Ops.narrow, Ops.reshape, Ops.cast  # torch's views need no program.

    def edit_logits(self, logits: Tensor, index: Tensor, values: Tensor) -> Tensor:
        # NumPy, since a torch op of this size would wake torch's own threads.
        edited = logits.numpy()
        where, (penalty, bias) = tuple(index.numpy().T), values.numpy().T
        old = edited[where]
        with np.errstate(all="ignore"):
            edited[where] = np.where(old > 0, old / penalty, old * penalty) + bias
        return logits

    def mask_logits(self, logits: Tensor, rows: Tensor, bits: Tensor) -> Tensor:
        masked, bits = regular(logits), regular(bits)
        program = self._kernels.program()
        program.mask_logits(rows_of(masked), rows_of(rows), rows_of(bits))
        self._kernels.run(program, ("mask_logits",))
        return masked

    def sample(self, logits: Tensor, settings: Tensor | None) -> Tensor:
        logits, tokens = regular(logits), torch.empty(logits.shape[0], dtype=torch.int32)
        settings = None if settings is None else regular(settings)
        program = self._kernels.program()
        setting_rows = ABSENT if settings is None else rows_of(settings)
        program.sample(rows_of(logits), setting_rows, rows_of(tokens))
        self._kernels.run(program, ("sample",))
        return tokens

    def logprobs(self, logits: Tensor, tokens: Tensor, top: int) -> tuple[Tensor, Tensor, Tensor]:
        logits, count = regular(logits), logits.shape[0]
        chosen = torch.empty(count, dtype=torch.float32)
        ids = torch.empty(count, top, dtype=torch.int32)
        values = torch.empty(count, top, dtype=torch.float32)
        program = self._kernels.program()
        program.logprobs(*map(rows_of, (logits, tokens, chosen, ids, values)))
        self._kernels.run(program, ("logprobs",))
        return chosen, ids, values
