import gc
import socket
import threading
from contextlib import suppress

import pytest

from engine.executor import WorkerLostError, worker_process
from engine.executor.child_process import Channel, ChildProcess, HungUpError, as_loss
from engine.executor.remote import ProcessLauncher


class ChildThread(ChildProcess):
    def __init__(self):
        ours, theirs = socket.socketpair()
        Channel.__init__(self, ours)
        threading.Thread(target=self.work, args=[theirs], daemon=True).start()

    def work(self, end):
        with end, suppress(HungUpError):
            parent = Channel(end)
            try:
                worker_process.serve(parent)
            except HungUpError:
                raise
            except Exception as error:
                parent.send(as_loss(error, "A worker"))
                while True:
                    parent.receive()

    def close(self, patience):
        self.socket.close()

    def _hung_up(self):
        return WorkerLostError("A worker's thread has ended.")


@pytest.fixture
def in_threads(monkeypatch, tmp_path_factory):
    """Run the ranks as threads, which spares each of them importing torch."""

    def launch(launcher, ranks, workers, abandoned):
        store = str(tmp_path_factory.mktemp("store") / "file")
        workers += [ChildThread() for _ in ranks]
        return [launcher._config(rank, len(ranks), store) for rank in ranks]

    monkeypatch.setattr(ProcessLauncher, "launch", launch)
    monkeypatch.setattr(gc, "freeze", lambda: None)
