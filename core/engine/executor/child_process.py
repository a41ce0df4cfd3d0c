"""A child process at the end of a socket pair, which nothing else can reach. Both ends are here.

It is not `multiprocessing`, which would import the user's script again.
"""

import ctypes
import os
import pickle
import select
import signal
import socket
import subprocess
import sys
import threading
import traceback
from collections import deque
from collections.abc import Mapping, Sequence
from concurrent.futures import Future
from contextlib import suppress
from importlib import import_module
from typing import Any, NoReturn

from engine.plugin import EngineError

_HEADER = 8  # Bytes that give the length of the pickle behind them.
_READ = 1 << 16
_LONGEST_WAIT = 1e6  # Seconds. A socket counts milliseconds in a C int.
_DYING_SECONDS = 30.0  # A process that is stuck in a driver outlasts even SIGKILL.
_PR_SET_PDEATHSIG = 1
_PROGRAM = f"from {__name__} import main; main()"


class WorkerLostError(EngineError):
    """A process has died, failed or hung. Its peers are of no more use either."""

    killed = False
    """By SIGKILL, which usually comes from outside and says little about what it was running."""


class NodesMissingError(WorkerLostError):
    """A cluster cannot start the workers now. It may be able to once a node is back."""


class HungUpError(Exception):
    """The other end of a channel has closed."""


class Channel:
    """Pickles over a socket. Any thread may send, and one may receive."""

    def __init__(self, end: socket.socket) -> None:
        self.socket = end
        self._poll = select.poll()
        self._poll.register(end, select.POLLIN)
        self._sending = threading.Lock()
        self._unread = bytearray()
        self._inbox: deque[object] = deque()

    def send(self, message: object) -> None:
        """If the other end has gone, it is `receive` that says so."""
        data = pickle.dumps(message, pickle.HIGHEST_PROTOCOL)
        with self._sending, suppress(ConnectionError):
            self.socket.sendall(len(data).to_bytes(_HEADER) + data)

    def receive(self, seconds: float | None = None) -> Any:
        """The next message, or None after so long a silence."""
        while not self._inbox and self._read(seconds):
            pass
        return self._inbox.popleft() if self._inbox else None

    def receive_all(self) -> list[object]:
        """The messages that have come, without waiting."""
        if not self._inbox:
            self._read(0)
        return [self._inbox.popleft() for _ in range(len(self._inbox))]

    def hang_up(self) -> None:
        with suppress(OSError):
            self.socket.shutdown(socket.SHUT_WR)

    def _read(self, seconds: float | None) -> bool:
        """Take in all that has come: a reader that waits for the GIL must not fall behind."""
        if not self._poll.poll(None if seconds is None else seconds * 1000):
            return False
        data, unread = b"", self._unread
        with suppress(ConnectionError):
            data = self.socket.recv(_READ)
        if not data:
            raise self._hung_up()
        unread += data
        while len(unread) >= (end := _HEADER + int.from_bytes(unread[:_HEADER])):
            self._inbox.append(pickle.loads(unread[_HEADER:end]))
            del unread[:end]
        return True

    def _hung_up(self) -> Exception:
        return HungUpError()


class ChildProcess(Channel):
    """Runs a module's `serve(parent)`. Reading raises `WorkerLostError` if it has died. If it has
    failed, its last message is one."""

    def __init__(
        self,
        name: str,
        module: str,
        timeout: float,
        folder: str,
        environment: Mapping[str, str],
        shared: Sequence[int] = (),
    ) -> None:
        """It has `timeout` seconds to read a message, and inherits the descriptors in `shared`."""
        ours, theirs = socket.socketpair()
        ours.settimeout(min(timeout, _LONGEST_WAIT))
        super().__init__(ours)
        self._name = name
        self._closed = threading.Event()
        started: Future[subprocess.Popen[bytes]] = Future()

        def be_parent() -> None:
            # Linux kills a child when the *thread* that made it ends, so this one stays.
            with theirs:
                arguments = str(theirs.fileno()), str(os.getpid()), name
                try:
                    process = subprocess.Popen(
                        [sys.executable, "-P", "-c", _PROGRAM, module, *arguments],
                        cwd=folder,
                        env={**environment, "PYTHONPATH": os.pathsep.join(map(str, sys.path))},
                        stdin=subprocess.DEVNULL,
                        pass_fds=[theirs.fileno(), *shared],
                        process_group=0,  # Ctrl-C is for the parent, which may still need it.
                    )
                except Exception as error:
                    started.set_exception(EngineError(f"Cannot start {sys.executable}: {error}"))
                else:
                    started.set_result(process)
            self._closed.wait()

        try:
            threading.Thread(target=be_parent, name="parent", daemon=True).start()
            self._process = started.result()
        except BaseException:
            self._closed.set()
            ours.close()
            raise

    def send(self, message: object) -> None:
        try:
            super().send(message)
        except TimeoutError:
            self._kill()
            self._name += " had stopped reading, and"

    def failure(self) -> WorkerLostError | None:
        """What it has reported, if anything. Its other messages are left to `receive`."""
        while self._read(0):
            pass
        last = self._inbox[-1] if self._inbox else None
        return last if isinstance(last, WorkerLostError) else None

    def close(self, patience: float) -> None:
        """End it. It gets so many seconds to close its device."""
        self.hang_up()
        with self.socket, suppress(OSError):
            self.socket.settimeout(patience)
            while self.socket.recv(_READ):
                pass
        self._kill()
        self._closed.set()

    def _kill(self) -> int:
        if self._process.returncode is None:  # Until it is reaped, its number is not reused.
            with suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        with suppress(subprocess.TimeoutExpired):
            return self._process.wait(_DYING_SECONDS)
        return -signal.SIGKILL

    def _hung_up(self) -> WorkerLostError:
        status = self._kill()
        how = f"exited with status {status}"
        if status < 0:
            how = f"was killed by signal {-status} ({signal.strsignal(-status)})"
        error = WorkerLostError(f"{self._name} {how}.")
        error.killed = status == -signal.SIGKILL
        return error


def main() -> NoReturn:
    """The program of a `ChildProcess`. It lasts until the parent hangs up or dies."""
    module, descriptor, parent_id, name = sys.argv[1:]
    if sys.platform == "linux":
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    # systemd and Slurm signal every process, and the parent needs this one while it drains.
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
        signal.signal(number, lambda *_: None)  # A compiler that it starts would inherit SIG_IGN.
    end = socket.socket(fileno=int(descriptor))
    end.setblocking(True)
    end.set_inheritable(False)
    parent = Channel(end)
    with suppress(HungUpError):
        try:
            if os.getppid() == int(parent_id):
                import_module(module).serve(parent)
        except HungUpError:
            raise
        except BaseException as error:
            parent.send(as_loss(error, name))
            while True:  # Leaving now would make its peers complain too.
                parent.receive()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(0)  # A library's own exit handlers might wait for peers that have gone.


def as_loss(error: BaseException, name: str) -> WorkerLostError:
    """What a child tells its parent of an error."""
    if isinstance(error, EngineError):
        return WorkerLostError(str(error))
    traceback.print_exception(error)
    return WorkerLostError(f"{name} failed ({type(error).__name__}: {error}).")
