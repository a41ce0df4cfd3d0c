"""A worker's side of the prefix cache on disk. Threads of its own do all that touches a file."""

import logging
import threading
import time
from collections.abc import Callable, Hashable, Mapping
from functools import partial
from typing import Any, Generic, TypeVar

import numpy as np
import torch

from engine.plugin import Page, StoreState, Transfers
from engine.worker.kv.cache import KvCache, LayerGroup
from engine.worker.kv.disk_files import PageFiles
from engine.worker.kv.disk_folder import OverBudgetError

logger = logging.getLogger("engine")

Job = TypeVar("Job", bound=Hashable)

# What reading a page is taken to cost, unless reads have been timed lately.
_FILE_SECONDS, _BYTES_PER_SECOND = 1e-4, 1e9
_TIMING_LASTS_SECONDS = 600.0
_LEARNING = 0.1
_REST_SECONDS = 60.0  # After a write has failed or been refused.


class DiskPages:
    def __init__(self, cache: KvCache, files: PageFiles) -> None:
        self._files = files
        # Groups at one place share their bytes.
        places = {(group.addressing.table, group.offset): group for group in cache.groups[::-1]}
        self._groups: list[list[LayerGroup]] = [[] for _ in cache.tables]
        for (table, _), group in sorted(places.items()):
            self._groups[table].append(group)
        self._assumed = self._page_seconds = _FILE_SECONDS + cache.page_bytes / _BYTES_PER_SECOND
        self._timed_until = self._resting_until = 0.0
        self._warned: set[type] = set()
        self._reader, self._writer = (
            _Background[int | Page]("disk-reader"),
            _Background[Page]("disk-writer"),
        )
        self._unwritten: dict[Page, Callable[[], None]] = {}
        self._done: dict[int | Page, Any] = {}

    def transfer(self, transfers: Transfers) -> StoreState:
        for page, block in transfers.writes:
            parts = [g.attention.read_blocks(_blocks(g, block)) for g in self._groups[page.table]]
            self._unwritten[page] = partial(self._write, page, parts)
        for page in self._writer.want(dict(self._unwritten)):
            del self._unwritten[page]
        for page, block in transfers.restores:
            self._restore(page, block, torch.from_numpy(self._done[page]))
        jobs: dict[int | Page, Callable[[], object]] = {}
        for number, hashes in transfers.searches.items():
            jobs[number] = partial(self._files.search, hashes)
        for page in transfers.reads:
            jobs[page] = partial(self._read, page)
        self._done = done = self._reader.want(jobs)
        return StoreState(
            found={number: done[number] for number in transfers.searches if number in done},
            read={page: done[page] is not None for page in transfers.reads if page in done},
            unwritten=len(self._unwritten),
            refusing=time.monotonic() < self._resting_until,
            page_seconds=self._estimate(),
        )

    def close(self) -> None:
        """It does not wait for a disk that is stuck."""
        self._reader.close()
        self._writer.close()

    def _restore(self, page: Page, block: int, data: torch.Tensor) -> None:
        groups = self._groups[page.table]
        for group, part in zip(groups, data.split(list(map(_bytes, groups))), strict=True):
            group.attention.write_blocks(
                _blocks(group, block), part.view(group.addressing.split, -1)
            )

    def _estimate(self) -> float:
        return self._page_seconds if time.monotonic() < self._timed_until else self._assumed

    def _read(self, page: Page) -> np.ndarray | None:
        began, estimate = time.monotonic(), self._estimate()
        data = self._files.read(page, sum(map(_bytes, self._groups[page.table])))
        if data is not None:
            # One hiccup must not rule the disk out.
            seconds = min(time.monotonic() - began, 10 * estimate)
            self._page_seconds = estimate + (seconds - estimate) * _LEARNING
            self._timed_until = began + _TIMING_LASTS_SECONDS
        return data

    def _write(self, page: Page, parts: list[torch.Tensor]) -> None:
        if time.monotonic() < self._resting_until:
            return
        flat = [part.numpy().ravel() for part in parts] or [np.empty(0, np.uint8)]
        parts.clear()
        try:
            self._files.write(page, np.concatenate(flat) if len(flat) > 1 else flat[0])
        except OverBudgetError as error:
            self._rest(error, "it has had an hour's writes. Raise --disk-cache-hourly-bytes")
        except OSError as error:
            fix = "Set ENGINE_CACHE_DIR to a folder of your own with room, or use --no-disk-cache"
            self._rest(error, f"{error.strerror}. {fix}")

    def _rest(self, error: Exception, why: str) -> None:
        self._resting_until = time.monotonic() + _REST_SECONDS
        if type(error) not in self._warned:
            self._warned.add(type(error))
            logger.warning("For now, no prefix is saved in %s: %s.", self._files.root, why)


class _Background(Generic[Job]):
    """Does the jobs that are wanted, in order. Its thread is a daemon, unlike a pool's, so that a
    stuck disk cannot keep the process from ending."""

    def __init__(self, name: str) -> None:
        self._changed = threading.Condition()
        self._todo: dict[Job, Callable[[], object]] = {}
        self._done: dict[Job, object] = {}
        self._closed = False
        self._failure: Exception | None = None
        threading.Thread(target=self._run, name=name, daemon=True).start()

    def want(self, jobs: Mapping[Job, Callable[[], object]]) -> dict[Job, Any]:
        """The results of those that are done. All other jobs are dropped."""
        with self._changed:
            if self._failure:
                raise self._failure
            self._done = {job: result for job, result in self._done.items() if job in jobs}
            self._todo = {job: run for job, run in jobs.items() if job not in self._done}
            if self._todo:
                self._changed.notify()
            return dict(self._done)

    def close(self) -> None:
        with self._changed:
            self._closed, self._todo, self._done = True, {}, {}
            self._changed.notify()

    def _run(self) -> None:
        try:
            while self._do_one():
                pass
        except Exception as error:  # Not the disk's fault, since the jobs deal with that.
            self._failure = error

    def _do_one(self) -> bool:
        with self._changed:
            self._changed.wait_for(lambda: self._todo or self._closed)
            if self._closed:
                return False
            job, run = next(iter(self._todo.items()))
        result = run()
        with self._changed:
            if self._todo.pop(job, None):
                self._done[job] = result
        return True


def _blocks(group: LayerGroup, page: int) -> np.ndarray:
    return page * group.addressing.split + np.arange(group.addressing.split)


def _bytes(group: LayerGroup) -> int:
    return group.attention.block_bytes * group.addressing.split
