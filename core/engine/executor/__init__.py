"""From a config to running workers. Torch is first imported when a device is opened."""

from engine.executor.child_process import NodesMissingError, WorkerLostError
from engine.executor.executor import Executor, ResolvedModel
from engine.executor.inspection import SetupReport, describe_setup, measure_peaks
from engine.executor.start import resolve_model, start_executor, start_executors

__all__ = [
    "Executor",
    "NodesMissingError",
    "ResolvedModel",
    "SetupReport",
    "WorkerLostError",
    "describe_setup",
    "measure_peaks",
    "resolve_model",
    "start_executor",
    "start_executors",
]
