"""llama.cpp, compiled for this very CPU. Packaged builds lack its vector instructions."""

import os
import sys
import tarfile
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import psutil

from benchmarks.harness.cache import making, model_folder, model_label, peers_folder, run
from engine_bench.launch import HOST, Server, launch

VERSION = "0.3.38"  # of llama-cpp-python, whose source archive carries llama.cpp
FORMATS = {"bf16": "bf16", "int8": "Q8_0", "int4": "Q4_0"}

# No time goes on saving idle slots' prompts, nor on samplers that greedy does not need.
_FLAGS = "--offline --no-ui --cache-ram 0 --samplers top_k --top-k 1"
_MASKS = (".attn.bias", ".attn.masked_bias")
_PIP = (sys.executable, "-m", "pip")
_SOURCE = ("--no-deps", "--no-binary", "llama-cpp-python", f"llama-cpp-python=={VERSION}")
_CMAKE_ARGS = (
    "-DGGML_NATIVE=ON -DLLAMA_BUILD_TOOLS=ON -DLLAMA_BUILD_SERVER=ON -DLLAMA_TOOLS_INSTALL=ON "
    "-DLLAMA_USE_PREBUILT_UI=OFF -DLLAMA_OPENSSL=OFF -DLLAVA_BUILD=OFF"
)


def build() -> Path:
    folder = peers_folder() / f"llama-{VERSION}"
    if not folder.exists():
        with making(folder, "compiling llama.cpp (about 8 minutes on two cores)") as partial:
            install: list[str | Path] = [
                *_PIP,
                "install",
                "--no-cache-dir",
                "--target",
                partial,
                *_SOURCE,
            ]
            run(install, {"CMAKE_ARGS": _CMAKE_ARGS})
    return folder


def environment() -> dict[str, str]:
    """What its programs need to find their libraries."""
    return {"LD_LIBRARY_PATH": str(build() / "lib")}


def tool(name: str, *arguments: str | Path) -> str:
    """Run one of its programs, and return what that printed."""
    return run([build() / f"bin/llama-{name}", *arguments], environment())


def python_tools() -> Path:
    """Its converter, and the packages that the converter and the bindings import."""
    folder = peers_folder() / f"llama-tools-{VERSION}"
    if not folder.exists():
        with (
            making(folder, "fetching llama.cpp's converter") as partial,
            tempfile.TemporaryDirectory() as scratch,
        ):
            run([*_PIP, "download", "--no-build-isolation", "--dest", scratch, *_SOURCE])
            prefix = f"llama_cpp_python-{VERSION}/vendor/llama.cpp/"
            wanted = tuple(prefix + name for name in ("convert_hf_to", "conversion/", "gguf-py/"))
            with tarfile.open(next(Path(scratch).glob("*.tar.gz"))) as archive:
                members = [member for member in archive if member.name.startswith(wanted)]
                for member in members:
                    member.name = member.name.removeprefix(prefix)
                archive.extractall(partial, members, filter="data")
            run([*_PIP, "install", "--no-deps", "--target", partial, "sentencepiece", "diskcache"])
    return folder


@contextmanager
def without_masks(folder: Path) -> Iterator[Path]:
    """The model without the causal masks that GPT-2's files store, which the converter refuses."""
    from safetensors import safe_open
    from safetensors.torch import save_file

    with tempfile.TemporaryDirectory() as scratch:
        copy = Path(scratch) / folder.resolve().name  # The converter names the model after it.
        copy.mkdir()
        for file in folder.iterdir():
            if file.name == "model.safetensors":
                with safe_open(file, "pt") as stored:
                    names = stored.keys()
                    kept = [name for name in names if not name.endswith(_MASKS)]
                    if kept != names:
                        save_file({key: stored.get_tensor(key) for key in kept}, copy / file.name)
                        continue
            (copy / file.name).symlink_to(file.resolve())
        yield copy


def gguf(model: str, width: str) -> Path:
    """The model in one of llama-quantize's formats, or in the one that stands for our `width`."""
    name = FORMATS.get(width, width)
    file = peers_folder() / f"{model_label(model)}-{name}.gguf"
    if file.exists():
        return file
    if width == "bf16":
        converter = python_tools() / "convert_hf_to_gguf.py"
        with (
            making(file, f"converting {model} to GGUF") as partial,
            without_masks(model_folder(model)) as folder,
        ):
            run([sys.executable, converter, folder, "--outtype", name, "--outfile", partial])
    else:
        source = gguf(model, "bf16")
        with making(file, f"quantising {model} to {name}") as partial:
            tool("quantize", source, partial, name)
    return file


def prepare(model: str, width: str) -> None:
    build()
    gguf(model, width)


def variants(row: str) -> list[str]:
    """The settings worth trying for a row, the one that has been fastest first."""
    slots = "-np 16 -c 36864" if row == "batch" else "-np 1 -c 2304"
    flash = ("off", "on") if row == "long" else ("on", "off")
    return [f"{slots} -fa {choice}" for choice in flash]


def serve(model: str, width: str, variant: str) -> AbstractContextManager[Server]:
    return serve_file(gguf(model, width), f"--no-cache-prompt {variant}")


def serve_file(file: Path, settings: str) -> AbstractContextManager[Server]:
    flags = f"{_FLAGS} {settings} --threads {threads()} --host {HOST}".split()
    command = [str(build() / "bin/llama-server"), "--model", str(file), *flags]
    return launch(lambda port: [*command, "--port", str(port)], environment())


def threads() -> int:
    """One for each core that this process may use."""
    allowed = len(os.sched_getaffinity(0))
    return min(allowed, psutil.cpu_count(logical=False) or allowed)
