"""OpenVINO GenAI, in a virtual environment of its own: it pins an older transformers."""

import sys
from contextlib import AbstractContextManager
from pathlib import Path

from benchmarks.harness.cache import making, model_folder, model_label, peers_folder, run
from benchmarks.harness.rival import has_bfloat16
from engine_bench.launch import Server, launch

VERSION = "2026.4.1"
FORMATS = {"bf16": "fp16", "int8": "int8"}  # It runs fp16 weights as bf16 where the CPU has it.
NO_TELEMETRY = {"CI": "true", "NNCF_CI": "1", "DO_NOT_TRACK": "1"}

_PACKAGES = (
    f"openvino-genai=={VERSION}",
    "optimum-intel==2.2.0",
    "nncf==3.4.0",
    "transformers==5.5.4",
    "torch==2.13.0",
)


def python() -> Path:
    folder = peers_folder() / f"openvino-{VERSION}"
    if not folder.exists():
        # The environment is renamed afterwards, so only `python -m` works in it, not its scripts.
        with making(folder, "installing OpenVINO GenAI (about 2 minutes)") as partial:
            run([sys.executable, "-m", "venv", partial])
            run([partial / "bin/python", "-m", "pip", "install", *_PACKAGES])
            # optimum-intel asks for it, and PyPI's build does not load beside a CPU-only torch.
            run([partial / "bin/python", "-m", "pip", "uninstall", "--yes", "torchvision"])
    return folder / "bin/python"


def export(model: str, width: str) -> Path:
    """The model in the format that stands for `width`."""
    name = FORMATS[width]
    folder = peers_folder() / f"{model_label(model)}-openvino-{name}"
    if not folder.exists():
        command: list[str | Path] = [
            python(),
            "-m",
            "optimum.commands.optimum_cli",
            "export",
            "openvino",
        ]
        options = ["--task", "text-generation-with-past", "--weight-format", name]
        source = model_folder(model)
        with making(folder, f"exporting {model} to OpenVINO {name} (about 2 minutes)") as partial:
            run([*command, "--model", source, *options, partial], NO_TELEMETRY)
    return folder


def prepare(model: str, width: str) -> None:
    python()
    export(model, width)


def variants(row: str) -> list[str]:
    """The settings worth trying for a row, the one that has been fastest first."""
    wide = "bf16" if has_bfloat16() else "f16"
    return [
        f"max_num_batched_tokens={tokens} KV_CACHE_PRECISION={kv}"
        for tokens in ((256, 2048) if wide == "bf16" else (2048, 256))
        for kv in (wide, "u8")
    ]


def serve(model: str, width: str, variant: str) -> AbstractContextManager[Server]:
    script = Path(__file__).with_name("openvino_server.py")
    command: list[str | Path] = [python(), "-P", script, export(model, width)]
    return launch(lambda port: [*command, str(port), *variant.split()], NO_TELEMETRY)
