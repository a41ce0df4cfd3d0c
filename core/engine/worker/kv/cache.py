"""A worker's KV cache: like layers grouped into attentions, over one pool of equal pages."""

import math
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache

from numpy import ndarray
from torch import Tensor

from engine.models.builder.parts import Parts
from engine.models.builder.state import LayerCache
from engine.plugin import Attention, AttentionSpec, Config, Device, EngineError
from engine.worker.attention.choice import AttentionChoice
from engine.worker.buffers import Addressing
from engine.worker.kv.tables import plan_tables

_ALIGNMENT = 256  # bytes


@dataclass(frozen=True)
class LayerGroup:
    """Like layers of one model, behind one block table."""

    model: Parts
    choice: AttentionChoice
    attention: Attention
    addressing: Addressing
    offset: int
    """Where its bytes start in a block."""


class KvCache:
    """A page is what the scheduler calls a block. It may hold several of an attention's blocks."""

    def __init__(
        self,
        config: Config,
        device: Device,
        models: Sequence[Parts],
        whole: Sequence[Parts],
        choose: Callable[[AttentionSpec], AttentionChoice],
    ) -> None:
        """`whole` are the same models, undivided."""
        self._config = config
        self._device = device
        self._choose = cache(choose)
        self._context = models[0].shard.context
        caches = [(model, each) for model in models for each in model.caches]
        stores = [each for _, each in caches if not each.source]
        tables = plan_tables([self._typed(c.spec) for m in whole for c in m.caches if not c.source])
        table_of = dict(zip(stores, tables.of_layer, strict=True))
        self.tables = tables.retentions
        for spec in (each.spec for each in stores if self._context.size > 1):
            if not (spec.partial or spec.recurrent):
                raise _indivisible(spec)
        self._shared = len(self.tables) > 1 or len(stores) < len(caches) or self.tables[0].recurrent
        self._memory: Tensor | None = None  # The pages, if they are shared.

        # Blocks must be equally long for all, so those that would choose shorter ones are told.
        paged = dict.fromkeys(self._typed(each.spec) for each in stores if not _by_page(each.spec))
        chosen = {self._create(spec, 1)[1].block_size for spec in paged}
        self._block_size = max(chosen, default=config.block_size or tables.least_tokens)
        self._insisted = self._block_size if len(chosen) > 1 else config.block_size
        # A page that can hold a recurrent state is filled with blocks of KV, whatever their size.
        self._split = -(-tables.least_tokens // self._block_size) if chosen else 1
        groups = math.lcm(self._block_size, *(each.spec.compression for each in stores))
        self._split += -self._split % (groups // self._block_size)  # A page is whole groups.
        self.page_tokens = self._block_size * self._split * self._context.size

        members: dict[tuple[Parts, int, AttentionSpec], list[LayerCache]] = defaultdict(list)
        for model, each in caches:
            if each.local and not each.source:
                members[model, table_of[each], each.spec].append(each)
        self.groups: list[LayerGroup] = []
        ends = [0] * len(self.tables)
        for (model, table, spec), layers in members.items():
            group = self._add(model, table, spec, len(layers), ends[table])
            ends[table] += self._aligned(group.attention.block_bytes)
            for index, each in enumerate(layers):
                each.place = group.attention, index
            if readers := [each for _, each in caches if each.source in layers]:
                few = not model.every_row  # They then run on the logit rows alone.
                twin = self._add(model, table, spec, len(layers), group.offset, logit_rows=few)
                for each in readers:
                    each.place = twin.attention, layers.index(each.source or each)
        unsplit = {table for each, table in table_of.items() if _by_page(each.spec)}
        states = (ends[table] for table in unsplit)
        blocks = (end for table, end in enumerate(ends) if table not in unsplit)
        if chosen:
            part = self._aligned(-(-max(states, default=0) // self._split))
            self.page_bytes = max(part, *blocks) * self._split
        else:
            self.page_bytes = max(states)

    @property
    def in_order(self) -> bool:
        """`Attention.in_order`, of all its recurrent layers."""
        return all(each.attention.in_order for each in self.groups if each.addressing.recurrent)

    def allocate(self, pages: int) -> None:
        """Make room for this many pages, dropping any earlier cache."""
        memory = self._device.pages(pages * self.page_bytes) if self._shared else None
        self._memory = memory
        for group in self.groups:
            attention, split = group.attention, group.addressing.split
            if memory is None:
                attention.allocate(pages * split)
            else:
                blocks = memory.view(pages * split, self.page_bytes // split)
                attention.share(blocks[:, group.offset : group.offset + attention.block_bytes])

    def copy(self, copies: ndarray) -> None:
        """Make `StepPlan.copies`."""
        assert self._memory is not None
        pages = self._memory.view(-1, self.page_bytes)
        for source, target in copies.tolist():
            self._device.copy(pages[source] if source >= 0 else None, pages[target])

    def most_pages(self) -> int | None:
        """How many fit within `Device.largest_allocation`, if there is one."""
        if (limit := self._device.largest_allocation) is None:
            return None
        if self._shared:
            return limit // self.page_bytes
        pieces = (
            -(-group.attention.block_bytes // group.attention.pieces) * group.addressing.split
            for group in self.groups
        )
        return limit // max(1, *pieces)

    def describe(self) -> str:
        """The backend for each kind of layer."""
        kinds = {layer_kind(group.choice.spec): group.choice.describe() for group in self.groups}
        notes = [
            f"{kind} layers: {name}" if len(kinds) > 1 else name for kind, name in kinds.items()
        ]
        if any(each.scales for group in self.groups for each in group.model.caches):
            notes.append("fp8 with the checkpoint's scales")
        return "; ".join(notes)

    def _add(
        self,
        model: Parts,
        table: int,
        spec: AttentionSpec,
        layers: int,
        offset: int,
        logit_rows: bool = False,
    ) -> LayerGroup:
        size: int | None
        if _by_page(spec):
            size = self.page_tokens
            addressing = Addressing(size, table, recurrent=spec.recurrent)
        else:
            size = self._insisted
            addressing = Addressing(self._block_size, table, self._split, self._context, logit_rows)
        addressing = replace(addressing, lookahead=spec.lookahead and not logit_rows)
        choice, attention = self._create(replace(self._typed(spec), block_size=size), layers)
        self.groups.append(LayerGroup(model, choice, attention, addressing, offset))
        return self.groups[-1]

    def _typed(self, spec: AttentionSpec) -> AttentionSpec:
        """A layer's spec, with what the user asked of the cache."""
        config = self._config
        fp8 = config.kv_cache_dtype == "fp8" and spec.kind in ("standard", "mla")
        return replace(spec, kv_dtype="fp8" if fp8 else spec.dtype, block_size=config.block_size)

    def _create(self, spec: AttentionSpec, layers: int) -> tuple[AttentionChoice, Attention]:
        config = self._config
        copies = config.swap_space > 0 or bool(config.disk_cache)
        choice = self._choose(spec := replace(spec, shared_pages=self._shared, block_copies=copies))
        # Unless it was asked for, the disk cache rules out no backend.
        copies |= config.disk_cache is None and "block_copies" in choice.backend.features
        spec = replace(spec, num_layers=layers, block_copies=copies)
        return choice, choice.backend.create(spec, self._device)

    def _aligned(self, size: int) -> int:
        return -(-size // _ALIGNMENT) * _ALIGNMENT if self._shared else size


def layer_kind(spec: AttentionSpec) -> str:
    """What people call such a layer."""
    if spec.kind == "compressor":
        return spec.kind
    return "windowed" if spec.window else "chunked" if spec.chunk else spec.kind


def _by_page(spec: AttentionSpec) -> bool:
    """Whether its block is a whole page."""
    return spec.recurrent or spec.compression > 1


def _indivisible(spec: AttentionSpec) -> EngineError:
    return EngineError(
        f"The state of the model's {spec.kind} layers cannot be shared out by position. Leave out "
        "--decode-context-parallel-size, and use --tensor-parallel-size."
    )
