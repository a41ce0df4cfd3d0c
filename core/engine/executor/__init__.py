"""From a config to running workers. Torch is first imported when a device is opened."""

from engine.executor.executor import Executor, start_executor, start_executors
from engine.executor.inspection import SetupReport, describe_setup, measure_peaks
from engine.executor.remote_workers import RemoteWorkers
from engine.executor.transport import WorkerLostError

__all__ = [
    "Executor",
    "RemoteWorkers",
    "SetupReport",
    "WorkerLostError",
    "describe_setup",
    "measure_peaks",
    "start_executor",
    "start_executors",
]
