"""The longest sequence that is served, and what would make it longer."""

from dataclasses import dataclass

from engine.plugin import Capacity
from engine.plugin.plan import most_blocks


@dataclass(frozen=True)
class ContextLimit:
    tokens: int
    longest: int
    """What the model, and its draft model, could take."""
    asked: int | None
    """--max-model-len."""
    capacity: Capacity
    block_bytes: int
    """What a block takes of one worker's --kv-cache-memory-bytes."""

    def remedy(self, needed: int | None) -> str:
        """The advice for a request of so many tokens. None: they were not counted."""
        wanted, flags, blocks = needed or self.longest, [], self.capacity.num_blocks
        if not self.tokens < wanted <= self.longest:
            return "Shorten it."
        cut_by_cache = self._blocks(self.tokens + 1) > blocks
        if wanted > self.asked if self.asked else not cut_by_cache:
            flags.append(f"--max-model-len {wanted}")
        if (enough := self._blocks(wanted)) > blocks:
            flags.append(f"--kv-cache-memory-bytes {enough * self.block_bytes}")
        if not flags:  # The platform takes less than was asked for.
            return "Shorten it."
        more = " or more" if needed else f", for the model's whole context of {wanted:,}"
        return f"Shorten it, or start the engine with {' and '.join(flags)}{more}."

    def _blocks(self, tokens: int) -> int:
        capacity = self.capacity
        return sum(most_blocks(table, tokens, capacity.block_size) for table in capacity.tables)
