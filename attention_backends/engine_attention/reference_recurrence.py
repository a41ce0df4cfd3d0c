"""The reference backend's recurrent layers, one token at a time."""

from collections.abc import Callable

import torch
from torch import Tensor

from engine.plugin import Attention, AttentionSpec


class ReferenceRecurrence(Attention):
    in_order = True

    def __init__(self, spec: AttentionSpec, device: torch.device) -> None:
        self.spec = spec
        self._device = device
        self.block_size = spec.block_size or 16
        self._block = spec.num_layers, *spec.state_shape
        self.block_bytes = 4 * torch.Size(self._block).numel()

    def allocate(self, num_blocks: int) -> None:
        shape = num_blocks, self.block_bytes
        self.share(torch.empty(shape, dtype=torch.uint8, device=self._device))

    def share(self, memory: Tensor) -> None:
        self.memory = memory
        self._states = memory.view(torch.float32).unflatten(1, self._block)

    def convolve(self, layer: int, x: Tensor, taps: Tensor) -> Tensor:
        def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([state, x[row].float()[None, :, None]], dim=2)
            return inputs[..., 1:], (inputs[0] * taps.T).sum(dim=1)

        return self._run(layer, x, advance)

    def scan(self, layer: int, x: Tensor, decay: Tensor, b: Tensor, c: Tensor) -> Tensor:
        group = self.spec.num_heads // self.spec.num_kv_heads
        b, c = (each.repeat_interleave(group, dim=1)[:, :, None] for each in (b, c))

        def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
            state = decay[row, :, None, None] * state + x[row, :, :, None] * b[row]
            return state, (state * c[row]).sum(dim=2)

        return self._run(layer, x, advance)

    def delta_rule(
        self,
        layer: int,
        queries: Tensor,
        keys: Tensor,
        values: Tensor,
        log_decay: Tensor,
        strengths: Tensor,
    ) -> Tensor:
        group = self.spec.num_heads // self.spec.num_kv_heads
        q, k = (
            _unit(x.float()).repeat_interleave(group, dim=1)[:, :, None] for x in (queries, keys)
        )
        decay = log_decay.float().exp()[:, :, None]

        def advance(state: Tensor, row: int) -> tuple[Tensor, Tensor]:
            state = state * decay[row]
            change = (values[row] - (state * k[row]).sum(dim=2)) * strengths[row, :, None]
            state = state + change[..., None] * k[row]
            return state, (state * q[row]).sum(dim=2) * keys.shape[2] ** -0.5

        return self._run(layer, values, advance)

    def _run(
        self, layer: int, x: Tensor, advance: Callable[[Tensor, int], tuple[Tensor, Tensor]]
    ) -> Tensor:
        host, size, states = self.batch.host, self.block_size, self._states[:, layer]
        output = x.new_zeros(x.shape)
        starts = host.query_starts.tolist()
        for seq, length in enumerate(host.seq_lens[: host.counts[1]].tolist()):
            table = host.block_tables[seq].tolist()
            first = length - (starts[seq + 1] - starts[seq])
            state = states[table[(first - 1) // size]] if first else torch.zeros_like(states[0])
            for row, position in enumerate(range(first, length), starts[seq]):
                state, output[row] = advance(state, row)
                ends_block = (position + 1) % size == 0 or position + 1 == length
                if ends_block and table[position // size] >= 0:
                    states[table[position // size]] = state
        return output


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(dim=-1, keepdim=True) + 1e-6).rsqrt()
