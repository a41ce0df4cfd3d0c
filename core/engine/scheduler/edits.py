"""The logit edits of one plan, gathered from its sequences."""

import numpy as np

from engine.plugin import KeptEdits, LogitEdits
from engine.scheduler.sampling import LogitEditor


class PlanEdits:
    """What the worker's lists have room for goes there. The rest is sent with every plan."""

    def __init__(self, room: int = 0) -> None:
        """`room` is `Capacity.kept_edits`."""
        self._room = room
        self._sent: list[tuple[int, np.ndarray, np.ndarray]] = []  # Logit row, tokens, values.
        self._rows: list[int] = []  # Those of `KeptEdits.rows`, end to end.
        self._changes: list[float] = []  # In fives: list, entry, token, penalty, bias.
        self._renewed: list[np.ndarray] = []  # The same, for lists that are written whole.

    def send(self, row: int, editor: LogitEditor, generated: int) -> None:
        """Edit the row for the draw that follows `generated` tokens, in this plan alone."""
        self._sent.append((row, *editor.edits(generated)))

    def keep(self, row: int, editor: LogitEditor, generated: int, place: int) -> None:
        """The same, by way of the worker's list number `place`."""
        room, size, changes = self._room, editor.size, editor.take_changes(generated)
        if size:
            self._rows += row, place, min(size, room)
        if changes is None:
            tokens, values = (part[:room] for part in editor.edits(generated))
            places, entries = np.full(len(tokens), place), np.arange(len(tokens))
            self._renewed.append(np.column_stack([places, entries, tokens, values]))
        else:
            for entry, change in changes.items():
                if entry < room:
                    self._changes += place, entry, *change
        if size > room:
            tokens, values = editor.edits(generated)
            self._sent.append((row, tokens[room:], values[room:]))

    def sent(self) -> LogitEdits | None:
        if not self._sent:
            return None
        rows, tokens, values = zip(*self._sent, strict=True)
        counts = [len(part) for part in tokens]
        index = np.empty((sum(counts), 2), np.int32)
        index[:, 0] = np.array(rows).repeat(counts)
        index[:, 1] = np.concatenate(tokens)
        return LogitEdits(index, np.concatenate(values)) if len(index) else None

    def kept(self) -> KeptEdits | None:
        if not self._rows:
            return None
        changes = np.concatenate([np.array(self._changes, float).reshape(-1, 5), *self._renewed])
        rows = np.array(self._rows, np.int32).reshape(-1, 3)
        return KeptEdits(rows, changes[:, :3].astype(np.int32), changes[:, 3:].astype(np.float32))
