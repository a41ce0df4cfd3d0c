"""The measurements. Each runs in a process of its own, so that a crash or a hang costs only itself.

A stage reports through `emit` as it goes, so one that is cut short keeps what it had found. To run
one alone, where the engine is installed, give its name, its arguments and a file for its findings:

    python -m tools.gpu_check.stages engine \\
        '{"platform":"cuda","dtype":"bfloat16","shape":"8b"}' out.json
"""

import faulthandler
import gc
import json
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager
from dataclasses import asdict
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from engine.discovery import build_config, choose, load_plugins, survey
from engine.executor import start_executor
from engine.executor.device_choice import choose_device
from engine.plugin import AttentionSpec, Config, Device, DType, EngineError
from tools.gpu_check.report import describe, write_json
from tools.gpu_check.shapes import LAYERS, SHAPES, Shape
from tools.gpu_check.workloads import Workloads, measure

Emit = Callable[[dict[str, Any]], None]


def machine(emit: Emit, platform: str | None) -> None:
    """Select the platform, open it and measure its limits."""
    verdicts = survey(load_plugins())
    emit({"platforms": {verdict.name: asdict(verdict.detection) for verdict in verdicts}})
    try:
        selected = choose(verdicts, platform).platform
    except EngineError:
        if platform:
            raise
        selected = None
    if selected is None or (selected.priority <= 0 and not platform):
        lines = [v.explain() for v in verdicts if not (v.platform and v.platform.priority <= 0)]
        raise EngineError("\n  ".join(["There is no usable GPU.", *lines]))
    with closing(_open(selected.name)) as device:
        dtype = next((d for d in device.dtypes if d != "float32"), device.dtypes[0])
        emit({"platform": selected.name, "dtype": dtype, "dtypes": device.dtypes})
        emit({"free_bytes": device.free_memory(), **asdict(device.peaks(dtype))})


def conformance(emit: Emit, platform: str, dtypes: list[DType], quick: bool, workers: int) -> None:
    from engine_conformance import CHECKS
    from tools.gpu_check.correctness import run_kit

    checks = list(CHECKS)
    if not _has_safetensors():
        checks.remove("model")
        emit({"notes": {"model check": "not run: it needs safetensors 0.8 or later"}})
    run_kit(emit, platform, {"only": checks, "dtype": dtypes, "quick": quick}, workers)


def tests(emit: Emit, platform: str, workers: int) -> None:
    from tools.gpu_check.correctness import run_tests

    run_tests(emit, platform, workers)


def layers(emit: Emit, platform: str, dtype: DType) -> None:
    """The start-up trial of each backend that takes a kind of layer, at a real model's shape."""
    from engine.worker.attention.choice import refusal
    from engine.worker.attention.trial import trial_failure

    backends = {b.name: b for plugin in load_plugins().installed for b in plugin.attention_backends}
    results: list[dict[str, str]] = []
    notes: dict[str, str] = {}
    with closing(_open(platform)) as device:
        trials = []
        for layer, (heads, groups, size, rest) in LAYERS.items():
            spec = AttentionSpec(1, heads, groups, size, size**-0.5, dtype, dtype, **rest)
            names = [name for name in device.attention_priority(spec) if name in backends]
            trials += [(name, layer, spec) for name in names if name != "reference"]
        # Ours first: the others may compile for minutes.
        for name, layer, spec in sorted(trials, key=lambda trial: "triton" not in trial[0]):
            status, detail = "not run", refusal(backends[name], spec, device)
            if detail is None:
                try:
                    detail = trial_failure(backends[name], spec, device)
                except Exception as error:  # One backend's fault must not hide the next one's.
                    detail = f"{type(error).__name__}: {error}"
                status = "failed" if detail else "passed"
            results.append({"name": f"{layer} layers on {name}", "status": status})
            notes[results[-1]["name"]] = f"{status}: {detail}" if detail else status
            emit({"results": results, "notes": notes})


def engine(
    emit: Emit,
    platform: str,
    dtype: DType,
    shape: str,
    settings: dict[str, Any] | None = None,
    profile: bool = False,
) -> None:
    """Time the workloads. `settings` are the engine's; `profile` also lists the kernels."""
    from tools.gpu_check.timing import profile_engine, time_engine

    model = SHAPES[shape]
    with closing(_open(platform)) as device:
        peaks = device.peaks(dtype)
    emit(asdict(peaks))
    usual = {
        "dtype": dtype,
        "load_format": "dummy",
        "quantization": "int4" if model.format == "int4" else None,
        "kv_cache_memory_bytes": model.cache_bytes(dtype),
    }
    began = time.perf_counter()
    with _folder(model) as folder:
        executor = start_executor(_config(platform, model=folder, **usual | (settings or {})))
    with closing(executor):
        notes = {"model": model.about} | executor.notes
        emit({"start_seconds": time.perf_counter() - began, "notes": notes})
        gc.freeze()  # As a server does.
        time_engine(emit, executor, Workloads(model), peaks)
        if profile:
            profile_engine(emit, executor, Workloads(model))


def transformers(emit: Emit, platform: str, dtype: DType, shape: str) -> None:
    from tools.gpu_check.peers import time_transformers

    with closing(_open(platform)) as device, _folder(SHAPES[shape]) as folder:
        time_transformers(emit, folder, device.torch_device, dtype, Workloads(SHAPES[shape]))


def vllm(emit: Emit, platform: str, dtype: DType, shape: str) -> None:
    from tools.gpu_check.peers import Vllm

    model = SHAPES[shape]
    with _folder(model) as folder:
        measure(Vllm(folder, dtype), Workloads(model), emit)


@contextmanager
def _folder(model: Shape) -> Iterator[str]:
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model.config()))
        yield folder


def _has_safetensors() -> bool:
    try:
        from safetensors import __version__
    except ImportError:
        return False
    return [int(part) for part in __version__.split(".")[:2]] >= [0, 8]


def _config(platform: str, **settings: object) -> Config:
    defaults = {"model": "-", "platform": platform, "skip_tokenizer_init": True}
    return build_config(load_plugins(), defaults | settings)


def _open(platform: str) -> Device:
    choice = choose_device(load_plugins(), _config(platform))
    return choice.open()


def _main(stage: str, arguments: str, output: str) -> None:
    found: dict[str, Any] = {}

    def emit(values: dict[str, Any]) -> None:
        found.update(values)
        write_json(Path(output), found)

    faulthandler.enable()
    try:
        globals()[stage](emit, **json.loads(arguments))
    except EngineError as error:
        emit({"error": str(error)})
        sys.exit(1)
    finally:
        print(*describe(found), sep="\n")


if __name__ == "__main__":
    _main(*sys.argv[1:])
