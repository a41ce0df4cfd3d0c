"""Responses that later requests may refer to: in memory, bounded in bytes, and apart for each key.

Everything is held as JSON text, so that its size is known. The responses of one conversation share
their items, so a turn costs only what it adds. Only the event loop's thread may use the store.
"""

from collections import OrderedDict
from collections.abc import Sequence
from dataclasses import dataclass, field

_OVERHEAD = 768  # Bytes, for the Python objects and table entries around one item or response.
_POINTER = 8


@dataclass(frozen=True, slots=True)
class Item:
    id: str
    json: bytes

    @property
    def size(self) -> int:
        return len(self.id) * 4 + len(self.json) + _OVERHEAD  # A character may take four bytes.


@dataclass(frozen=True, slots=True)
class Record:
    body: bytes
    items: tuple[Item, ...]  # The conversation, to the end of this response's output.
    inputs: int  # How many of them came before that output.

    @property
    def size(self) -> int:
        """Without its items, which are shared."""
        return len(self.body) + _POINTER * len(self.items) + _OVERHEAD


@dataclass(slots=True)
class _Held:
    item: Item
    uses: int = 0


@dataclass
class _Shelf:
    """What one key has stored."""

    size: int = 0
    records: OrderedDict[str, Record] = field(default_factory=OrderedDict)  # Least recent first.
    held: dict[Item, _Held] = field(default_factory=dict)
    # An item that a client sends back whole keeps its id, but may differ. The latest is last.
    by_id: dict[str, dict[Item, None]] = field(default_factory=dict)

    def add(self, id: str, record: Record) -> None:
        items = tuple(map(self._hold, record.items))
        self.records[id] = Record(record.body, items, record.inputs)
        self.size += record.size

    def _hold(self, item: Item) -> Item:
        held = self.held.setdefault(item, _Held(item))
        self.size += 0 if held.uses else item.size
        held.uses += 1
        versions = self.by_id.setdefault(item.id, {})
        versions.pop(item, None)
        versions[held.item] = None
        return held.item

    def remove(self, id: str) -> None:
        record = self.records.pop(id)
        self.size -= record.size
        for item in record.items:
            held = self.held[item]
            held.uses -= 1
            if not held.uses:
                del self.held[item]
                self.size -= item.size
                del self.by_id[item.id][item]
                if not self.by_id[item.id]:
                    del self.by_id[item.id]


class ResponseStore:
    def __init__(self, capacity: int, max_conversation_bytes: int) -> None:
        self.capacity = capacity
        self.max_conversation_bytes = max_conversation_bytes
        self.size = 0
        self._shelves: dict[str, _Shelf] = {}

    def record(self, tenant: str, id: str) -> Record | None:
        shelf = self._shelves.get(tenant)
        if not shelf or id not in shelf.records:
            return None
        shelf.records.move_to_end(id)
        return shelf.records[id]

    def items(self, tenant: str, ids: Sequence[str]) -> dict[str, Item]:
        """Those that are stored."""
        found = self._shelves[tenant].by_id if tenant in self._shelves else {}
        return {id: next(reversed(found[id])) for id in ids if id in found}

    def add(self, tenant: str, id: str, record: Record) -> bool:
        """Whether it was kept. Room comes from the key that holds most, so that a busy key cannot
        push out a quiet one's conversations."""
        if record.size + sum(item.size for item in set(record.items)) > self.capacity:
            return False
        shelf = self._shelves.setdefault(tenant, _Shelf())
        self.size -= shelf.size
        shelf.add(id, record)
        self.size += shelf.size
        while self.size > self.capacity:
            fullest = max(self._shelves, key=lambda each: self._shelves[each].size)
            self.remove(fullest, next(iter(self._shelves[fullest].records)))
        return id in shelf.records

    def remove(self, tenant: str, id: str) -> None:
        shelf = self._shelves[tenant]
        self.size -= shelf.size
        shelf.remove(id)
        self.size += shelf.size
        if not shelf.records:
            del self._shelves[tenant]
