"""The lists of logit edits that stay on the device from step to step."""

import numpy as np
import torch
from torch import Tensor

from engine.plugin import Device, KeptEdits, Ops
from engine.worker.buffers import uploaded


def list_size(device: Device) -> int:
    """`Capacity.kept_edits`. A device that the host waits for gains nothing by keeping any."""
    return 8192 if device.asynchronous else 0


class EditLists:
    def __init__(self, device: Device, ops: Ops, count: int) -> None:
        self._device = device
        self._ops = ops
        shape = count, list_size(device), 3
        self._lists = torch.empty(shape, dtype=torch.int32, device=device.torch_device)

    def apply(self, kept: KeptEdits, logits: Tensor) -> Tensor:
        """Write the changes, and edit the logits, perhaps in place."""
        if len(kept.index):
            changes = uploaded(self._device, np.hstack([kept.index, kept.values.view(np.int32)]))
            self._lists.index_put_((changes[:, 0], changes[:, 1]), changes[:, 2:])
        rows, total = uploaded(self._device, kept.rows), int(kept.rows[:, 2].sum())
        return self._ops.edit_logits_from_(logits, self._lists, rows, total)
