"""The inputs of models whose RoPE depends on more than a token's place in its sequence."""

from collections.abc import Mapping

import numpy as np
import torch
from torch import Tensor

from engine.models.builder.parts import Parts
from engine.models.layers.rope import AXIS_POSITIONS, ROPE_ROWS
from engine.plugin import Device, StepPlan
from engine.plugin.plan import POSITION_OFFSETS, SHORT_ROPE


class RopeRows:
    """A `Feed` for a model whose frequencies change with a sequence's length."""

    def __init__(self, device: Device, parts: Parts, tokens: int) -> None:
        assert parts.rope_switch is not None
        self._upload = device.upload
        self._switch = parts.rope_switch
        self._context = parts.context
        self._rows = torch.zeros(tokens, dtype=torch.int32, device=device.torch_device)
        self.inputs: Mapping[str, Tensor] = {ROPE_ROWS: self._rows}

    def fill(self, plan: StepPlan) -> None:
        rows = _positions(plan)
        if (short := plan.token_inputs.get(SHORT_ROPE)) is not None:
            # A draft model is told what the model is, and its own switch may come sooner.
            rows[(short > 0) & (rows < self._switch)] += self._context
        self._upload(rows, self._rows[: len(rows)])


class AxisPositions:
    """A `Feed` for a model whose positions have three axes."""

    def __init__(self, device: Device, tokens: int) -> None:
        self._upload = device.upload
        indices = torch.arange(tokens, dtype=torch.int32, device=device.torch_device)
        axes = {name: torch.zeros_like(indices) for name in AXIS_POSITIONS}
        self.inputs: Mapping[str, Tensor] = {ROPE_ROWS: indices, **axes}

    def fill(self, plan: StepPlan) -> None:
        positions = _positions(plan)
        for name, offsets in zip(AXIS_POSITIONS, POSITION_OFFSETS, strict=True):
            moved = positions + plan.token_inputs.get(offsets, 0)
            self._upload(moved, self.inputs[name][: len(moved)])


def _positions(plan: StepPlan) -> np.ndarray:
    starts = plan.query_starts
    offsets = (plan.seq_lens - starts[1:]).repeat(np.diff(starts))
    positions: np.ndarray = np.arange(len(offsets), dtype=np.int32) + offsets
    return positions
