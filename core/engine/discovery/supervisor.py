"""Runs plugins' code in forked children, where it can crash, hang and print without harm.

Only a process without threads may fork. Any other runs this file as a script, so it imports as
little as it can: every start-up waits for it.
"""

import gc
import json
import os
import selectors
import signal
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import asdict
from functools import reduce
from importlib import import_module
from typing import Any, TypedDict, get_args

import pluggy

from engine.plugin import Detection, DeviceInfo, Status, hookspecs

ProbeJob = tuple[str, str | None]
"""A plugin, as `module` or `module:object`, and the platform to detect. None: only load it."""


class ProbeOutcome(TypedDict, total=False):
    """How a job ended: exactly one of the first four, and `printed`."""

    result: Any
    raised: str
    status: int
    """It died. Negative: by this signal."""
    timed_out: bool
    printed: str
    """The last line that it wrote to standard output or error."""


def supervise(
    jobs: Sequence[ProbeJob], timeout: float, lifeline: int | None = None
) -> list[ProbeOutcome]:
    """Run the jobs, all at once, and give up on them if the pipe `lifeline` closes."""
    selector, children = selectors.PollSelector(), []
    try:
        for job in jobs:
            children.append(child := _Child(job, timeout))
            for pipe in (child.answer_pipe, child.print_pipe):
                selector.register(pipe, selectors.EVENT_READ, child)
        if lifeline is not None:
            selector.register(lifeline, selectors.EVENT_READ)
        deadline = time.monotonic() + timeout
        while not all(child.done for child in children) and time.monotonic() < deadline:
            for key, _ in selector.select(deadline - time.monotonic()):
                if key.data is None:
                    deadline = 0
                elif not key.data.read(key.fd):
                    selector.unregister(key.fd)
    finally:
        outcomes = [child.end() for child in children]
    return outcomes


class _Child:
    def __init__(self, job: ProbeJob, timeout: float) -> None:
        (self.answer_pipe, answer_end), (self.print_pipe, print_end) = os.pipe(), os.pipe()
        self._answer, self._printed, self.done = b"", b"", False
        self._pid = os.fork()
        if self._pid == 0:
            try:
                os.setpgid(0, 0)
                gc.disable()  # A collection would copy every inherited page.
                signal.signal(signal.SIGALRM, signal.SIG_DFL)
                signal.alarm(int(timeout) + 5)  # In case its supervisor is killed.
                os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
                os.dup2(print_end, 1)
                os.dup2(print_end, 2)
                with open(answer_end, "w") as pipe:
                    pipe.write(_attempt(*job) + "\n")
            finally:
                os._exit(1)
        with suppress(OSError):  # On both sides of the fork, since either may run first.
            os.setpgid(self._pid, self._pid)
        os.close(answer_end)
        os.close(print_end)

    def read(self, pipe: int) -> bool:
        """Take what is waiting in one of its pipes. False if the pipe has closed."""
        chunk = os.read(pipe, 1 << 16)
        if pipe == self.print_pipe:
            self._printed = (self._printed + chunk)[-4096:]
        else:
            self._answer += chunk
            self.done = not chunk or chunk.endswith(b"\n")
        return bool(chunk)

    def end(self) -> ProbeOutcome:
        """Kill it, with whatever it started."""
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(self._pid, signal.SIGKILL)
        os.close(self.answer_pipe)
        os.close(self.print_pipe)
        printed = last_line(self._printed)[-300:]
        if not self.done:  # Not waited for: a process that is stuck in a driver may never die.
            return ProbeOutcome(timed_out=True, printed=printed)
        _, status = os.waitpid(self._pid, 0)
        if not self._answer.endswith(b"\n"):
            return ProbeOutcome(status=os.waitstatus_to_exitcode(status), printed=printed)
        outcome: ProbeOutcome = json.loads(self._answer)
        return outcome | ProbeOutcome(printed=printed)


def new_manager() -> pluggy.PluginManager:
    manager = pluggy.PluginManager("engine")
    manager.add_hookspecs(hookspecs)
    return manager


def _attempt(target: str, name: str | None) -> str:
    try:
        manager = new_manager()
        module, _, path = target.partition(":")
        manager.register(reduce(getattr, filter(None, path.split(".")), import_module(module)))
        platforms = {p.name: p for found in manager.hook.engine_platforms() for p in found}
        if name is None:
            manager.hook.engine_attention_backends()
            return json.dumps(ProbeOutcome(result=None))
        found = platforms[name].detect()
        if not isinstance(found, Detection) or found.status not in get_args(Status):
            raise TypeError(f"detect() returned {found!r}, not a Detection with a known status")
        answer = json.dumps(ProbeOutcome(result=asdict(found)))
        as_detection(json.loads(answer)["result"])  # Fail here, where the blame is clear.
        return answer
    except BaseException as error:
        return json.dumps(ProbeOutcome(raised=f"{type(error).__name__}: {error}"))


def as_detection(result: dict[str, Any]) -> Detection:
    """A job's result, back from JSON."""
    devices = tuple(DeviceInfo(**device) for device in result["devices"])
    hints = result["hints"]
    texts = [result["reason"], result["remedy"], *hints]
    texts += [text for device in devices for text in (device.name, device.uuid)]
    if isinstance(hints, str) or not all(isinstance(text, str) for text in texts):
        raise TypeError("reason, remedy, a device's name and uuid, and each hint must be a str")
    if not all(isinstance(d.memory_bytes, int) and isinstance(d.details, dict) for d in devices):
        raise TypeError("a device's memory_bytes must be an int, and its details a dict")
    return Detection(**{**result, "devices": devices, "hints": tuple(hints)})


def last_line(output: bytes) -> str:
    return output.decode(errors="replace").strip().rpartition("\n")[2]


if __name__ == "__main__":
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)  # If inherited as ignored, statuses are lost.
    request = json.loads(sys.argv[1])
    # We came with the caller's whole `sys.path`, which would mislead a vendor's own Python tools.
    os.environ["PYTHONPATH"] = request.pop("python_path")
    finished = supervise(**request, lifeline=sys.stdin.fileno())
    print("\n" + json.dumps(finished), flush=True)
    os._exit(0)
