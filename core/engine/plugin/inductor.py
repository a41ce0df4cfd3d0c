"""The default compiler: Inductor, ahead of time. Its code loads without a toolchain."""

import os
import re
import tempfile
import warnings
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule

from engine.plugin.compiler import Compiler
from engine.plugin.errors import EngineError

# The environment variables that it and Triton read, and those of them that change no code.
_VARIABLE = re.compile(r"(TORCH_?INDUCTOR|AOT_?INDUCTOR|AOTI|TRITON)_")
_HARMLESS = re.compile(r"(_DIR|_HOME|_PATH|COMPILE_THREADS)$|_REDIS_")
_SHELL_SYNTAX = re.compile(r"""[\s'"\\]""")


class Inductor(Compiler):
    """Subclass it to add a platform's passes or factors."""

    name = "inductor"
    # It fuses these with their neighbours, which a kernel of their own prevents.
    inlined = frozenset(
        {"unary", "binary", "reduce", "cast", "concat", "take_rows", "narrow", "reshape", "gather"}
        | {"rms_norm", "add_rms_norm", "layer_norm", "gated_act", "rope", "weighted_sum"}
    )

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def factors(self) -> Mapping[str, str]:
        # The host's side of the code is built for this very processor and number of threads.
        host = torch.cpu.get_capabilities()
        found = {
            "processor": str(host.get("cpu_name")),
            "host features": " ".join(sorted(name for name, has in host.items() if has is True)),
            "vectors": torch.backends.cpu.get_cpu_capability(),
            "threads": str(torch.get_num_threads()),
        }
        runtime = getattr(torch, self._device.type, None)
        if chip := getattr(runtime, "get_device_name", None):
            found["chip"] = chip(self._device)
        for name, value in os.environ.items():
            if _VARIABLE.match(name) and not _HARMLESS.search(name):
                found[name] = value
        return found

    def compile(self, graph: GraphModule, inputs: Sequence[Tensor]) -> bytes:
        from torch._inductor import aot_compile
        from torch._inductor.package.package import package_aoti
        from torch._inductor.runtime.cache_dir_utils import temporary_cache_dir
        from torch.fx.experimental.proxy_tensor import make_fx

        if _SHELL_SYNTAX.search(parent := tempfile.gettempdir()):
            raise EngineError(
                f"Inductor cannot build in the temporary folder {parent!r}, whose path has a "
                "space, a quote or a backslash. Set TMPDIR to another folder."
            )
        options = {"aot_inductor.package": True, "aot_inductor.enable_line_tables": False}
        by_row: dict[Any, Callable[..., Any]] = {
            torch.ops.aten.mm.default: _row_times_matrix,
            torch.ops.aten.addmm.default: _bias_plus_row_times_matrix,
        }
        graph = make_fx(graph, by_row, tracing_mode="symbolic")(*inputs)
        # A new folder each time: Inductor would trust a file that a killed build left half written.
        with tempfile.TemporaryDirectory(prefix="engine-") as folder, temporary_cache_dir(folder):
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                files: Any = aot_compile(graph, tuple(inputs), options=options)
            package_aoti(package := f"{folder}/piece.pt2", files)
            return Path(package).read_bytes()

    def load(self, code: bytes) -> Callable[..., Sequence[Tensor]]:
        index = -1 if self._device.index is None else self._device.index
        with tempfile.TemporaryDirectory(prefix="engine-") as folder:
            (package := Path(folder, "piece.pt2")).write_bytes(code)
            # Single-threaded, it records no events, and so can be captured in a device graph.
            loader = torch._C._aoti.AOTIModelPackageLoader(str(package), "model", True, 1, index)
        return lambda *inputs: loader.boxed_run(list(inputs))


def _row_times_matrix(x: Tensor, matrix: Tensor) -> Any:
    """For one row, a reduction fused with its neighbours is faster than the library's matmul."""
    if not (isinstance(x.shape[0], int) and x.shape[0] == 1):
        return NotImplemented
    return (x.float() * matrix.T.float()).sum(1)[None].to(x.dtype)


def _bias_plus_row_times_matrix(bias: Tensor, x: Tensor, matrix: Tensor, **scales: float) -> Any:
    product = NotImplemented if scales else _row_times_matrix(x, matrix)
    return product if product is NotImplemented else product + bias
