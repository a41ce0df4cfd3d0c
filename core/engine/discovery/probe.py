"""Asking plugins questions that may crash or hang them, through the supervisor."""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Sequence

from engine.discovery import supervisor
from engine.discovery.settings import Setting
from engine.discovery.supervisor import ProbeJob, ProbeOutcome, as_detection, last_line, supervise
from engine.plugin import Detection, EngineError

TIMEOUT_VARIABLE = "ENGINE_PROBE_TIMEOUT"
DEFAULT_TIMEOUT = 30.0  # Seconds. Waking the driver of several idle GPUs is slow.
_GRACE = 30.0  # Seconds for the supervisor to start, on a machine under load.


def probe(jobs: Sequence[ProbeJob]) -> list[Detection]:
    """Detect platforms, all at once.

    Always from a fresh interpreter, so that no verdict depends on what the caller has loaded.
    """
    if not jobs:
        return []
    timeout = _timeout()
    detections = []
    for outcome in _supervise_afresh(jobs, timeout):
        if "result" in outcome:
            detections.append(as_detection(outcome["result"]))
            continue
        remedy = "Check the vendor's driver, then update or uninstall the plugin."
        if "timed_out" in outcome:
            remedy = f"Check the vendor's driver. If it is only slow, raise {TIMEOUT_VARIABLE}."
        detections.append(Detection("broken", f"Its probe {_failure(outcome, timeout)}", remedy))
    return detections


def fatal_imports(targets: Sequence[str]) -> dict[str, str]:
    """The plugins whose loading would crash or hang this process, and how."""
    if not targets:
        return {}
    timeout = _timeout()
    run = supervise if _can_fork() else _supervise_afresh
    outcomes = run([(target, None) for target in targets], timeout)
    return {
        target: f"A process that loaded it {_failure(outcome, timeout)}"
        for target, outcome in zip(targets, outcomes, strict=True)
        if "status" in outcome or "timed_out" in outcome
    }


def _can_fork() -> bool:
    threads = "/proc/self/task"  # Native libraries' too, which `threading` does not know.
    alone = os.path.isdir(threads) and len(os.listdir(threads)) == 1
    return alone and signal.getsignal(signal.SIGCHLD) == signal.SIG_DFL


def _supervise_afresh(jobs: Sequence[ProbeJob], timeout: float) -> list[ProbeOutcome]:
    python_path = os.environ.get("PYTHONPATH", "")
    request = json.dumps({"jobs": jobs, "timeout": timeout, "python_path": python_path})
    # The supervisor ends its children when this pipe closes: on Ctrl-C, or when we are killed.
    lifeline, held = os.pipe()
    try:
        process = subprocess.Popen(
            [sys.executable, "-P", supervisor.__file__, request],
            env=os.environ | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))},
            stdin=lifeline,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            start_new_session=True,
        )
    except OSError as error:
        os.close(held)
        raise EngineError(f"Cannot start {sys.executable} to look for hardware: {error}") from None
    finally:
        os.close(lifeline)
    with process:
        try:
            output, errors = process.communicate(timeout=timeout + _GRACE)
        except subprocess.TimeoutExpired:
            process.kill()
            output, errors = b"", b"it did not finish in time"
        finally:
            os.close(held)
    if process.returncode or not output:
        cause = last_line(errors) or f"it {_ending(process.returncode)}"
        raise EngineError(f"The process that looks for hardware failed: {cause}")
    outcomes: list[ProbeOutcome] = json.loads(last_line(output))
    return outcomes


def _timeout() -> float:
    if not (text := os.environ.get(TIMEOUT_VARIABLE, "").strip()):
        return DEFAULT_TIMEOUT
    setting = Setting(TIMEOUT_VARIABLE, float, DEFAULT_TIMEOUT, "", {"gt": 0, "le": 3600})
    try:
        return float(setting.parse(text))
    except EngineError:
        raise EngineError(
            f"{TIMEOUT_VARIABLE} is {text!r}, but must be in seconds: {setting.accepts}."
        ) from None


def _failure(outcome: ProbeOutcome, timeout: float) -> str:
    if "raised" in outcome:
        return f"raised {outcome['raised']}"
    how = _ending(outcome["status"]) if "status" in outcome else f"gave no answer in {timeout:g} s"
    return f"{how}." + (f" It last printed {outcome['printed']!r}." if outcome["printed"] else "")


def _ending(status: int) -> str:
    if status >= 0:
        return f"exited with status {status}"
    return f"was killed by signal {-status} ({signal.strsignal(-status)})"
