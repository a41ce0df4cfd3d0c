"""The sequences that wait, and whose turn it is.

The sequences of one request are a group (`Sequence.group`). Groups take turns, in order of arrival,
so a request with thousands of inputs delays another by a turn. Requests of one sequence each are
simply served first come, first served. Nothing here takes longer as the queue grows.
"""

from collections import Counter, OrderedDict
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import islice

from engine.scheduler.sequence import Sequence

# The batch is shared among at most this many groups. With smaller shares, a backlog would part the
# choices of every request, and the later ones would find their prompt evicted.
_SHARES = 8
_LOOKAHEAD = 2 * _SHARES  # Groups at the front of the queue that may go out of turn.


@dataclass(slots=True)
class _Group:
    seqs: OrderedDict[Sequence, None] = field(default_factory=OrderedDict)
    spent: float | None = None
    """How much of its turn, from 0 to 1. None: the turn has not begun."""


class WaitingQueue:
    """It also counts each group's running sequences: tell it of each with `admit` and `release`."""

    def __init__(self, max_tokens: int, max_running: int) -> None:
        self._max_tokens = max_tokens
        self._max_running = max_running
        self._groups: OrderedDict[object, _Group] = OrderedDict()
        self._running: Counter[object] = Counter()
        self._total_running = 0

    def __bool__(self) -> bool:
        return bool(self._groups)

    def __contains__(self, seq: Sequence) -> bool:
        return seq.group in self._groups and seq in self._groups[seq.group].seqs

    def __iter__(self) -> Iterator[Sequence]:
        return (seq for group in self._groups.values() for seq in group.seqs)

    def append(self, seq: Sequence) -> None:
        if seq.group not in self._groups:
            self._groups[seq.group] = _Group()
        self._groups[seq.group].seqs[seq] = None

    def prepend(self, seq: Sequence) -> None:
        """Put it first in its group, and the group first in the queue."""
        self.append(seq)
        self._groups[seq.group].seqs.move_to_end(seq, last=False)
        self.begin_turn(seq.group)

    def remove(self, seq: Sequence) -> None:
        seqs = self._groups[seq.group].seqs
        del seqs[seq]
        if not seqs:
            del self._groups[seq.group]

    def heads(self, skipped: Container[Sequence]) -> Iterator[Sequence]:
        """The next sequence of each of the first few groups, from the one whose turn it is."""
        if len(self._groups) > 1:
            key, first = next(iter(self._groups.items()))
            if (first.spent or 0) >= 1:
                self.end_turn(key)
        for group in islice(self._groups.values(), _LOOKAHEAD):
            if seq := next((seq for seq in group.seqs if seq not in skipped), None):
                yield seq

    def begin_turn(self, group: object) -> None:
        self._groups[group].spent = None
        self._groups.move_to_end(group, last=False)

    def end_turn(self, group: object) -> None:
        self._groups[group].spent = None
        self._groups.move_to_end(group)

    def admit(self, seq: Sequence) -> None:
        """A turn lasts for a step of prompts, or for a share of the batch if they stay in it."""
        group = self._groups[seq.group]
        self.remove(seq)
        tokens, following = len(seq.tokens) - seq.computed, next(iter(group.seqs), None)
        if group.spent is None and following and following.tokens == seq.tokens:
            tokens = 0  # Other choices follow a prompt while it is cached, however long it is.
        seqs = self._max_running // (_SHARES if seq.end > len(seq.tokens) else 1)
        group.spent = (group.spent or 0) + max(tokens / self._max_tokens, 1 / max(seqs, 1))
        self._running[seq.group] += 1
        self._total_running += 1

    def release(self, seq: Sequence) -> None:
        self._total_running -= 1
        self._running[seq.group] -= 1
        if not self._running[seq.group]:
            del self._running[seq.group]

    def least_served(self, heads: Iterable[Sequence]) -> Sequence | None:
        """Of `heads`, the one whose group has the fewest running, if any group has several."""
        if len(self._running) == self._total_running:
            return None
        return min(heads, key=lambda seq: self._running[seq.group], default=None)

    def over_share(self, seq: Sequence) -> object | None:
        """The group that has the most sequences running, if it should give one up for `seq`."""
        group, count = self._running.most_common(1)[0]
        share = max(self._running[seq.group] + (seq in self), self._total_running // _SHARES)
        return group if count > share else None
