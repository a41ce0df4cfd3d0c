"""The measurements. Each runs in a process of its own, so that a crash or a hang costs only itself.

A stage reports through `emit` as it goes, so one that is cut short keeps what it had found.
"""

import faulthandler
import json
import random
import sys
import time
from collections.abc import Callable
from contextlib import closing
from dataclasses import asdict
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import Any

from engine.discovery import build_config, choose, load_plugins, survey
from engine.executor import start_executor
from engine.executor.device_choice import choose_device
from engine.plugin import AttentionSpec, Config, Device, DType, EngineError
from tools.gpu_check.shapes import BATCH, LAYERS, SHAPES, Shape

Emit = Callable[[dict[str, Any]], None]
_REPEATS = 3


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


def conformance(emit: Emit, platform: str, dtypes: list[DType], quick: bool) -> None:
    from engine.conformance import CHECKS, Result, check_platform

    results = []

    def keep(result: Result) -> None:
        results.append(asdict(result))
        emit({"results": results})

    checks = list(CHECKS)
    if not _has_safetensors():
        checks.remove("model")
        emit({"notes": {"model check": "not run: it needs safetensors 0.8 or later"}})
    report = check_platform(platform, on_result=keep, only=checks, dtype=dtypes, quick=quick)
    if not report.ok:
        lines = [f"{r.check} {r.name} {r.variant}: {r.detail}" for r in report.failures]
        raise EngineError("\n  ".join([f"{len(lines)} checks failed.", *lines]))


def layers(emit: Emit, platform: str, dtype: DType) -> None:
    """The start-up trial of each backend that takes a kind of layer, at a real model's shape."""
    from engine.worker.attention_choice import refusal
    from engine.worker.attention_trial import trial_failure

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


def engine(emit: Emit, platform: str, dtype: DType, shape: str) -> None:
    """Decode speed of one sequence, from its first token; then a batch's, prefill included."""
    from engine.scheduler import Sampling, Scheduler, Sequence

    model, began = SHAPES[shape], time.perf_counter()
    with TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(model.config()))
        config = _config(platform, model=folder, dtype=dtype, load_format="dummy")
        executor = start_executor(config)
    emit({"start_seconds": time.perf_counter() - began, "notes": executor.notes})

    def run(count: int) -> tuple[float, float]:
        """The seconds to the first token, and from then to the last."""
        scheduler = Scheduler(executor.capacity, executor.submit, prefix_caching=False)
        sampling = Sampling(max_tokens=model.output_tokens)
        sequences = [Sequence(prompt, sampling) for prompt in _prompts(model, count)]
        start = time.perf_counter()
        for sequence in sequences:
            scheduler.add(sequence)
        while not scheduler.step():
            pass
        first = time.perf_counter()
        while scheduler.busy:
            scheduler.step()
        end = time.perf_counter()
        for sequence in sequences:
            if sequence.error:
                raise sequence.error
        return first - start, end - first

    with closing(executor):
        run(1)
        seconds = median(run(1)[1] for _ in range(_REPEATS))
        emit({"decode_tokens_per_second": (model.output_tokens - 1) / seconds})
        run(BATCH)
        seconds = median(sum(run(BATCH)) for _ in range(_REPEATS))
        emit({"batch_tokens_per_second": BATCH * model.output_tokens / seconds})


def transformers(emit: Emit, platform: str, dtype: DType, shape: str) -> None:
    """The same batch through `generate`, with its default attention and cache."""
    model = SHAPES[shape]
    with closing(_open(platform)) as device:
        import torch
        from transformers import AutoModelForCausalLM, LlamaConfig

        build: Any = AutoModelForCausalLM.from_config
        config = LlamaConfig(**model.config(), eos_token_id=None, pad_token_id=0)
        with device.torch_device:
            peer = build(config, dtype=getattr(torch, dtype)).eval()
            ids = torch.tensor(_prompts(model, BATCH))

        def run() -> float:
            start, mask = time.perf_counter(), torch.ones_like(ids)
            output = peer.generate(
                ids, attention_mask=mask, max_new_tokens=model.output_tokens, do_sample=False
            )
            tokens = output[:, model.prompt_tokens :].cpu().numel()
            return float(tokens / (time.perf_counter() - start))

        run()
        emit({"batch_tokens_per_second": median(run() for _ in range(_REPEATS))})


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


def _prompts(model: Shape, count: int) -> list[list[int]]:
    draw = random.Random(0)
    return [draw.choices(range(1, model.vocabulary), k=model.prompt_tokens) for _ in range(count)]


def _main(stage: str, arguments: str, output: str) -> None:
    found: dict[str, Any] = {}

    def emit(values: dict[str, Any]) -> None:
        found.update(values)
        draft = Path(output).with_suffix(".draft")
        draft.write_text(json.dumps(found))
        draft.replace(output)

    faulthandler.enable()
    try:
        globals()[stage](emit, **json.loads(arguments))
    except EngineError as error:
        emit({"error": str(error)})
        sys.exit(1)


if __name__ == "__main__":
    _main(*sys.argv[1:])
