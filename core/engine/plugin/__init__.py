"""The plugin API: the only part of core that a plugin imports.

Importing it does not import torch. The names that need torch load when first used.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from engine.plugin.arrays import DeviceArray, as_tensor
from engine.plugin.attention import (
    Attention,
    AttentionKind,
    AttentionSpec,
    Batch,
    BatchArrays,
)
from engine.plugin.attention_backend import AttentionBackend
from engine.plugin.buckets import Axis, Bucket
from engine.plugin.cache import TuningFile, cache_folder
from engine.plugin.compiler import Compiler, Pass
from engine.plugin.config import Config, DType, Quantization, WeightFormat, setting
from engine.plugin.errors import EngineError
from engine.plugin.family import ModelFamily
from engine.plugin.fusion import Fusion
from engine.plugin.graphs import GraphWrapper, Step
from engine.plugin.hookspecs import hookimpl
from engine.plugin.host import HostResources, host_resources
from engine.plugin.plan import (
    Capacity,
    Image,
    KeptEdits,
    Limits,
    LogitEdits,
    Retention,
    StepOutput,
    StepPlan,
    TokenMasks,
)
from engine.plugin.platform import Detection, DeviceInfo, Placement, Platform, Status
from engine.plugin.profile import Peaks, Span
from engine.plugin.store import Page, StoreState, Transfers
from engine.plugin.weights import Blocks, Minifloats, Quantized, Weight, join_pieces
from engine.plugin.worker import Pending, Worker, WorkerWrapper

if TYPE_CHECKING:
    from engine.graph.fuse import fuse
    from engine.graph.lowered import BufferArray, LoweredGraphs, LoweredOps
    from engine.graph.record import record
    from engine.graph.split import Section, split
    from engine.plugin.communicator import Communicator, Group
    from engine.plugin.device import Device
    from engine.plugin.inductor import Inductor
    from engine.plugin.ops import COMPOSITES, PRIMITIVES, Activation, Binary, Ops, Reduction, Unary
    from engine.plugin.recording import Call, Recording, Value
    from engine.plugin.toolkit import Layout, SubBatch, page_view

_NEEDS_TORCH = {
    "engine.graph.fuse": ("fuse",),
    "engine.graph.lowered": ("BufferArray", "LoweredGraphs", "LoweredOps"),
    "engine.graph.record": ("record",),
    "engine.graph.split": ("Section", "split"),
    "engine.plugin.communicator": ("Communicator", "Group"),
    "engine.plugin.device": ("Device",),
    "engine.plugin.inductor": ("Inductor",),
    "engine.plugin.ops": (
        "COMPOSITES",
        "PRIMITIVES",
        "Activation",
        "Binary",
        "Ops",
        "Reduction",
        "Unary",
    ),
    "engine.plugin.recording": ("Call", "Recording", "Value"),
    "engine.plugin.toolkit": ("Layout", "SubBatch", "page_view"),
}

__all__ = [
    "COMPOSITES",
    "PRIMITIVES",
    "Activation",
    "Attention",
    "AttentionBackend",
    "AttentionKind",
    "AttentionSpec",
    "Axis",
    "Batch",
    "BatchArrays",
    "Binary",
    "Blocks",
    "Bucket",
    "BufferArray",
    "Call",
    "Capacity",
    "Communicator",
    "Compiler",
    "Config",
    "DType",
    "Detection",
    "Device",
    "DeviceArray",
    "DeviceInfo",
    "EngineError",
    "Fusion",
    "GraphWrapper",
    "Group",
    "HostResources",
    "Image",
    "Inductor",
    "KeptEdits",
    "Layout",
    "Limits",
    "LogitEdits",
    "LoweredGraphs",
    "LoweredOps",
    "Minifloats",
    "ModelFamily",
    "Ops",
    "Page",
    "Pass",
    "Peaks",
    "Pending",
    "Placement",
    "Platform",
    "Quantization",
    "Quantized",
    "Recording",
    "Reduction",
    "Retention",
    "Section",
    "Span",
    "Status",
    "Step",
    "StepOutput",
    "StepPlan",
    "StoreState",
    "SubBatch",
    "TokenMasks",
    "Transfers",
    "TuningFile",
    "Unary",
    "Value",
    "Weight",
    "WeightFormat",
    "Worker",
    "WorkerWrapper",
    "as_tensor",
    "cache_folder",
    "fuse",
    "hookimpl",
    "host_resources",
    "join_pieces",
    "page_view",
    "record",
    "setting",
    "split",
]


def __dir__() -> list[str]:
    return __all__


def __getattr__(name: str) -> Any:
    for module, names in _NEEDS_TORCH.items():
        if name in names:
            return getattr(import_module(module), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
