"""Which row of RoPE's table each token reads, in a model whose frequencies depend on length."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from engine.models.builder.parts import Parts
from engine.models.layers.rope import ROPE_ROWS
from engine.plugin import Device, StepPlan
from engine.plugin.plan import SHORT_ROPE


class RopeRows:
    """A `Feed`."""

    def __init__(self, device: Device, parts: Parts, tokens: int) -> None:
        assert parts.rope_switch is not None
        self._upload = device.upload
        self._switch = parts.rope_switch
        self._context = parts.context
        self._rows = torch.zeros(tokens, dtype=torch.int32, device=device.torch_device)
        self.inputs: Mapping[str, Tensor] = {ROPE_ROWS: self._rows}

    def fill(self, plan: StepPlan) -> None:
        starts = plan.query_starts
        offsets = (plan.seq_lens - starts[1:]).repeat(np.diff(starts))
        rows = np.arange(len(offsets), dtype=np.int32) + offsets
        if (short := plan.token_inputs.get(SHORT_ROPE)) is not None:
            # A draft model is told what the model is, and its own switch may come sooner.
            rows[(short > 0) & (rows < self._switch)] += self._context
        self._upload(rows, self._rows[: len(rows)])
