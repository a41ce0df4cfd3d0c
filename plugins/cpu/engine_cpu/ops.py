"""The CPU's ops. Activations are float32 whatever the weights are."""

from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch import Tensor

from engine.plugin import Blocks, Ops, Quantized, Weight, WeightFormat
from engine_cpu import weights
from engine_cpu.arena import Arena, heap_bytes
from engine_cpu.coverage import has_kernel, is_view
from engine_cpu.fusion import record_call, rewrite
from engine_cpu.kernels import ABSENT, Kernels, regular, rows_of
from engine_cpu.pages import Slabs
from engine_cpu.replay import Replay

_NO_COUNTS = torch.empty(0)


def _eager(op: str) -> Callable[..., Any]:
    """Run one op the way a step is run: as a recording, of a single call."""

    def run(self: "CpuOps", *args: Any, **kwargs: Any) -> Any:
        recording = record_call(self, op, *args, **kwargs)
        if not all(is_view(call) or has_kernel(call) for call in recording.calls):
            return getattr(Ops, op)(self, *args, **kwargs)
        arena = Arena(heap_bytes, _NO_COUNTS)
        replay = Replay(self._kernels, self, rewrite(recording, self), {}, arena)
        replay.run()
        results = replay.outputs
        return results if len(results) > 1 else results[0] if results else None

    return run


class CpuOps(Ops):
    quantizations = ("int8", "int4")
    block_kinds = tuple(weights.BLOCK_LAYOUTS)

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(torch.float32, torch.device("cpu"))
        self._kernels = kernels
        self._slabs = Slabs()

    def pack(self, matrix: Tensor, format: WeightFormat) -> Weight:
        return weights.pack(self._kernels, self._slabs, matrix, format)

    def pack_quantized(self, matrix: Quantized) -> Weight | None:
        return weights.pack_quantized(self._kernels, self._slabs, matrix)

    def pack_blocks(self, matrix: Blocks) -> Weight:
        return weights.pack_blocks(self._kernels, self._slabs, matrix)

    embed = _eager("embed")
    linear = _eager("linear")
    unary = _eager("unary")
    binary = _eager("binary")
    reduce = _eager("reduce")
    concat = _eager("concat")
    take_rows = _eager("take_rows")
    top_k = _eager("top_k")
    gather = _eager("gather")
    segment_linear = _eager("segment_linear")
    write_kv = _eager("write_kv")
    attend = _eager("attend")
    select_keys = _eager("select_keys")
    convolve = _eager("convolve")
    scan = _eager("scan")
    all_reduce = _eager("all_reduce")
    all_gather = _eager("all_gather")
    rms_norm = _eager("rms_norm")
    add_rms_norm = _eager("add_rms_norm")
    layer_norm = _eager("layer_norm")
    gated_act = _eager("gated_act")
    rope = _eager("rope")
    rope_write_kv = _eager("rope_write_kv")
    weighted_sum = _eager("weighted_sum")
    moe = _eager("moe")
    lora = _eager("lora")
    add_rms_norm_linear = _eager("add_rms_norm_linear")
    gated_act_linear = _eager("gated_act_linear")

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
