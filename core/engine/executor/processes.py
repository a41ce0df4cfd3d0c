"""Worker processes on this host, each at the end of a socket pair."""

import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import tempfile
import threading
import time
from collections import deque
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from queue import SimpleQueue
from typing import Any

from engine.discovery import Selection
from engine.executor.device_choice import place
from engine.executor.transport import HEADER, Job, WorkerLostError, count_sharers, frame
from engine.plugin import Config, EngineError

_READ = 1 << 16  # bytes
_LONGEST_POLL = 3600.0  # Seconds. `poll` takes milliseconds in a C int.
_DYING_SECONDS = 30.0  # A process that is stuck in a driver outlasts even SIGKILL.


class ProcessLauncher:
    """Launches workers here, in the folder and environment that the engine started in."""

    def __init__(self, selection: Selection, config: Config) -> None:
        self._platform = selection.platform.name
        self._config = config
        self._placements = place(selection, config, config.workers)
        self._surroundings = os.getcwd(), dict(os.environ)
        self._folders = ExitStack()

    def launch(self, ranks: range) -> "Processes":
        with ExitStack() as stack:
            if sys.platform == "linux":  # A file with no name cannot be left behind.
                shared = [os.memfd_create("store")]
                stack.callback(os.close, *shared)
                store = f"/proc/self/fd/{shared[0]}"
            else:
                folder = self._folders.enter_context(tempfile.TemporaryDirectory())
                store, shared = os.path.join(folder, "store"), []
            return Processes(self._jobs(ranks, store), shared, *self._surroundings)

    def close(self) -> None:
        self._folders.close()

    def _jobs(self, ranks: range, store: str) -> list[Job]:
        places, hosts = self._placements, ("",) * len(ranks)
        return [
            Job(self._platform, self._config, places[r], r, hosts, count_sharers(places, r), store)
            for r in ranks
        ]


class Processes:
    """A `Transport`. `shared` are descriptors that its processes inherit."""

    def __init__(
        self, jobs: Sequence[Job], shared: Sequence[int], folder: str, environment: dict[str, str]
    ) -> None:
        self.jobs = jobs
        self._children: list[_Child] = []
        self._poll = select.poll()
        self._closed = threading.Event()
        started: SimpleQueue[Exception | None] = SimpleQueue()

        def be_parent() -> None:
            # Linux kills a child when the *thread* that made it ends, so this one stays.
            try:
                for job in jobs:
                    self._children.append(_Child(job, shared, folder, environment))
                started.put(None)
            except Exception as error:
                started.put(error)
            self._closed.wait()

        threading.Thread(target=be_parent, name="workers", daemon=True).start()
        try:
            if error := started.get():
                raise EngineError(f"Cannot start {sys.executable} as a worker: {error}")
        except BaseException:
            self.close(0)
            raise
        self._by_descriptor = {child.socket.fileno(): child for child in self._children}
        for descriptor in self._by_descriptor:
            self._poll.register(descriptor, select.POLLIN)

    def send(self, message: object, ranks: Sequence[int]) -> None:
        data = memoryview(frame(message))
        for rank in ranks:
            child = self._children[rank]
            if rest := child.write(data):
                self._send_slowly(child, rest)

    def receive(self, rank: int, seconds: float) -> Any:
        inbox, deadline = self._children[rank].inbox, time.monotonic() + seconds
        while not inbox and self._wait(deadline):
            pass
        return inbox.popleft() if inbox else None

    def close(self, patience: float) -> None:
        children, self._children = self._children, []
        deadline = time.monotonic() + patience
        for child in children:
            with suppress(OSError):
                child.socket.shutdown(socket.SHUT_WR)
        for child in children:
            child.end(deadline)
        self._closed.set()

    def _send_slowly(self, child: "_Child", rest: memoryview) -> None:
        """Go on reading meanwhile: the worker may be stuck in a long reply of its own."""
        seconds = self.jobs[0].config.worker_timeout
        deadline = time.monotonic() + seconds
        self._poll.modify(child.socket, select.POLLIN | select.POLLOUT)
        while rest := child.write(rest):
            if not self._wait(deadline):
                raise WorkerLostError(f"Worker {child.rank} has read nothing for {seconds:g} s.")
        self._poll.modify(child.socket, select.POLLIN)

    def _wait(self, deadline: float) -> bool:
        """Take in what any of them has sent. False if there was nothing until the deadline."""
        left = max(deadline - time.monotonic(), 0)
        events = self._poll.poll(min(left, _LONGEST_POLL) * 1000)
        for descriptor, event in events:
            if event != select.POLLOUT:
                self._by_descriptor[descriptor].read()
        return bool(events) or left > _LONGEST_POLL


class _Child:
    """Not `multiprocessing`, which would import the user's script again."""

    def __init__(
        self, job: Job, shared: Sequence[int], folder: str, environment: dict[str, str]
    ) -> None:
        self.rank = job.rank
        self.inbox: deque[object] = deque()
        self._unread = bytearray()
        self.socket, theirs = socket.socketpair()
        self.socket.setblocking(False)
        path = {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
        with theirs:
            arguments = map(str, (theirs.fileno(), os.getpid()))
            self._process = subprocess.Popen(
                [sys.executable, "-P", "-m", "engine.executor.worker_process", *arguments],
                cwd=folder,
                env=environment | path | dict(job.placement.environment),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno(), *shared],
                process_group=0,  # Ctrl-C is for the server, which may still need its workers.
            )

    def write(self, data: memoryview) -> memoryview:
        """Returns what did not fit."""
        try:
            return data[self.socket.send(data) :]
        except BlockingIOError:
            return data
        except OSError:
            raise self._death() from None

    def read(self) -> None:
        try:
            data = self.socket.recv(_READ)
        except OSError:
            data = b""
        if not data:
            raise self._death()
        unread = self._unread
        unread += data
        while len(unread) >= (end := HEADER + int.from_bytes(unread[:HEADER])):
            message = pickle.loads(unread[HEADER:end])
            del unread[:end]
            if isinstance(message, WorkerLostError):
                raise message
            self.inbox.append(message)

    def end(self, deadline: float) -> None:
        with self.socket, suppress(OSError):
            while (left := deadline - time.monotonic()) > 0:
                self.socket.settimeout(left)
                if not self.socket.recv(_READ):
                    break
        self._kill()

    def _kill(self) -> int:
        if self._process.returncode is None:  # Until it is reaped, its number is not reused.
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_DYING_SECONDS)
        return -signal.SIGKILL

    def _death(self) -> WorkerLostError:
        status = self._kill()
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        error = WorkerLostError(f"Worker {self.rank} {how}.")
        error.killed = status == -signal.SIGKILL
        return error
