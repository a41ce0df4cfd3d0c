"""A store for `FakeWorker`, which answers late and loses pages as often as it is told to."""

from random import Random

from engine.plugin import StoreState
from engine.plugin.store import label


class FakeDisk:
    def __init__(self, late=0.0, damaged=0.0):
        self.late, self.damaged = late, damaged
        self.page_seconds = 0.0
        self.pages = {}
        self.transfers = []
        self._random = Random(0)
        self._read = {}

    def transfer(self, transfers, blocks, guessed):
        self.transfers.append(transfers)
        for page, block in transfers.writes:
            table, slots = blocks[block]
            assert table == page.table
            # A sealed page must hold nothing that its own tokens do not give, as they do a guess.
            texts = [text for (draft, _), text in slots.items() if not draft]
            texts = [text for text in texts if len(text) <= page.length or text not in guessed]
            longest = max(texts, key=len)
            assert all(text == longest[: len(text)] for text in texts), "another's KV"
            assert len(longest) == page.length
            self.pages[page] = dict(slots)
        for page, block in transfers.restores:
            blocks[block] = page.table, dict(self._read[page])
        self._read = {page: self._read[page] for page in transfers.reads if page in self._read}
        for page in transfers.reads:
            if page not in self._read and self._in_time():
                if self._random.random() < self.damaged:
                    self.pages.pop(page, None)
                self._read[page] = self.pages.get(page)
        return StoreState(
            found={
                n: self._list(each) for n, each in transfers.searches.items() if self._in_time()
            },
            read={page: slots is not None for page, slots in self._read.items()},
            page_seconds=self.page_seconds,
        )

    def _in_time(self):
        return self._random.random() >= self.late

    def _list(self, hashes):
        found = (page for page in self.pages if page.parent in hashes)
        return frozenset((page.table, page.length, label(page.digest)) for page in found)
