import gc
import threading
from queue import Empty, SimpleQueue

import pytest

from engine.executor import worker_process
from engine.executor.processes import ProcessLauncher


class Line(worker_process._Parent):
    def __init__(self):
        self.down, self.up = SimpleQueue(), SimpleQueue()
        self.receive, self.send = self.down.get, self.up.put

    def least(self, number):
        self.send(number)
        if (answer := self.receive()) is None:
            raise EOFError
        return answer

    def work(self, failures):
        job = self.receive()
        try:
            worker_process._serve(job, self)
        except Exception as error:
            failures.append(error)


class Threads:
    def __init__(self, jobs):
        self.jobs, self.lines, self.failures = jobs, [Line() for _ in jobs], []
        for line in self.lines:
            threading.Thread(target=line.work, args=[self.failures], daemon=True).start()

    def send(self, message, ranks):
        for rank in ranks:
            self.lines[rank].down.put(message)

    def receive(self, rank, seconds):
        while not self.failures:
            try:
                return self.lines[rank].up.get(timeout=0.01)
            except Empty:
                if not seconds:
                    return None
        raise self.failures[0]

    def close(self, patience):
        self.send(None, range(len(self.lines)))


@pytest.fixture
def in_threads(monkeypatch, tmp_path_factory):
    """Run the ranks as threads, which spares each of them importing torch."""

    def launch(launcher, ranks):
        return Threads(launcher._jobs(ranks, str(tmp_path_factory.mktemp("store") / "file")))

    monkeypatch.setattr(ProcessLauncher, "launch", launch)
    monkeypatch.setattr(gc, "freeze", lambda: None)
