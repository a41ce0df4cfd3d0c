"""longrope for each sequence. transformers chooses its frequencies by the longest in a batch."""

from __future__ import annotations

from copy import copy
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn

from engine.models.builder.parts import Parts
from engine.models.transformers_tier.layers import Link


def switch_by_sequence(module: Any, parts: Parts) -> None:
    """If the model's frequencies change within the context, let each token say which it wants."""
    for part in module.modules():
        kinds = getattr(part, "rope_type", None)
        by_layer = kinds if isinstance(kinds, dict) else {None: kinds}
        for layer_type in (name for name, kind in by_layer.items() if kind == "longrope"):
            settings = part.config.rope_parameters
            settings = settings[layer_type] if layer_type else settings
            if (length := settings["original_max_position_embeddings"]) < parts.context:
                parts.switch_rope_at(length)
                module.engine_link.rope_switch = length
                if not isinstance(part, _BothWays):
                    part.__class__ = _both_ways(part.__class__)


class _BothWays(nn.Module):
    """Runs the model's own rotary code for a short batch and for a long one."""

    engine_link: Link

    def forward(self, x: Tensor, position_ids: Tensor, *more: Any, **named: Any) -> Any:
        switch, is_short = self.engine_link.rope_switch, self.engine_link.short_rope
        # The code writes its choice into a buffer. A traced step may write only to what it made.
        twin, zero = copy(self), position_ids.new_zeros(())
        twin._buffers = {name: self.get_buffer(name) + zero for name in self._buffers}
        own = super(_BothWays, twin).forward
        short = own(x, position_ids.clamp(max=switch - 1), *more, **named)
        long = own(x, nn.functional.pad(position_ids, (0, 1), value=switch), *more, **named)

        def choose(short: Tensor, long: Tensor) -> Tensor:  # [1, tokens, size]
            return torch.where(is_short[:, None], short, long[:, :-1])

        return choose(short, long) if isinstance(short, Tensor) else tuple(map(choose, short, long))


@cache
def _both_ways(own: type) -> type:
    return type(own.__name__, (_BothWays, own), {})
