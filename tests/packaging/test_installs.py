"""Each way to install, outside the checkout and in a new virtual environment."""

import json
import os
import platform
import shutil
import subprocess
import sysconfig
import tempfile
import venv
import zipfile
from pathlib import Path

import pytest

from tests.support.models import GPT2
from tests.support.server import Server
from tests.support.tiny_tokenizer import CHATML

pytestmark = pytest.mark.slow

TORCH_INDEX = "https://download.pytorch.org/whl/cpu"
X86_SETS = ("portable", "avx2", "avx_vnni", "avx512", "avx512_vnni", "avx512_bf16")

ENVIRONMENT = {name: value for name, value in os.environ.items() if not name.startswith("PYTHON")}
ENVIRONMENT |= {"CUDA_VISIBLE_DEVICES": "", "ENGINE_API_KEY": ""}
if shutil.which("ccache"):
    # The three builds then compile the kernels once. Paths must match, so each builds in its tree.
    ENVIRONMENT |= {
        "CMAKE_CXX_COMPILER_LAUNCHER": "ccache",
        "CCACHE_BASEDIR": tempfile.gettempdir(),
        "SKBUILD_BUILD_DIR": "build/native",
    }


def run(*command, cwd):
    result = subprocess.run(
        command, cwd=cwd, env=ENVIRONMENT, capture_output=True, text=True, timeout=1800
    )
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


class Venv:
    """A new virtual environment. Its commands run in its own folder, far from any source."""

    def __init__(self, folder, libraries_of=None):
        venv.create(folder, symlinks=True, with_pip=libraries_of is None)
        self.folder = folder
        self.site = Path(sysconfig.get_path("purelib", vars={"base": str(folder)}))
        # Other people's packages are linked, where installing them again would take a minute.
        for path in libraries_of.site.iterdir() if libraries_of else ():
            if not path.name.startswith("engine"):
                (self.site / path.name).symlink_to(path)

    def run(self, program, *arguments):
        return run(self.folder / "bin" / program, *arguments, cwd=self.folder)

    def install(self, *arguments):
        self.run("python", "-m", "pip", "install", "--no-compile", *arguments)


@pytest.fixture(scope="module")
def repository(source):
    identity = ["-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    run("git", "init", cwd=source)
    run("git", "add", ".", cwd=source)
    run("git", *identity, "-c", "commit.gpgsign=false", "commit", "-m", "Test", cwd=source)
    return source


@pytest.fixture(scope="module")
def dist(repository):
    """What `make wheels` leaves as the first command in a clone."""
    run("make", "wheels", cwd=repository)
    return repository / "dist"


@pytest.fixture(scope="module")
def from_sdists(dist, repository, tmp_path_factory):
    """The one environment whose libraries pip chooses and installs."""
    installed = Venv(tmp_path_factory.mktemp("sdists"))
    pins = (repository / "constraints.txt").read_text().split()
    (torch,) = (f"{pin}+cpu" for pin in pins if pin.startswith("torch=="))
    try:
        installed.install(torch)
    except AssertionError:  # As in the Makefile: pip's own indexes, or else PyTorch's.
        installed.install(torch, "--extra-index-url", TORCH_INDEX)
    installed.install(*dist.glob("engine-*.tar.gz"), *dist.glob("engine_cuda-*.tar.gz"))
    return installed


@pytest.fixture(scope="module")
def from_wheels(dist, from_sdists, tmp_path_factory):
    installed = Venv(tmp_path_factory.mktemp("wheels"), libraries_of=from_sdists)
    # No index: these names are not ours there.
    only_wheels = ("--no-index", "--only-binary", ":all:")
    installed.install(*only_wheels, "--find-links", dist, "engine", "engine-cuda")
    return installed


@pytest.fixture(scope="module")
def from_git(repository, from_sdists, tmp_path_factory):
    installed = Venv(tmp_path_factory.mktemp("git"), libraries_of=from_sdists)
    url = f"git+{repository.as_uri()}"
    installed.install(url, f"{url}#subdirectory=plugins/cuda")
    return installed


def test_make_wheels_builds_five_sdists_and_five_wheels(dist):
    names = ["engine", "engine_cuda", "engine_rocm", "engine_xla", "engine_xpu"]
    for pattern in ("*.tar.gz", "*.whl"):
        assert sorted(file.name.partition("-")[0] for file in dist.glob(pattern)) == names


def test_the_root_wheel_holds_every_file_of_its_packages_and_the_kernels(dist, repository):
    expected = set()
    for parent in ("core", "kits", "attention_backends", "plugins/cpu", "plugins/triton"):
        expected.update(run("git", "ls-files", "engine*", cwd=repository / parent).split())
    with zipfile.ZipFile(*dist.glob("engine-*.whl")) as wheel:
        held = {name for name in wheel.namelist() if ".dist-info/" not in name}
        assert expected <= held
        (native,) = held - expected
        library = wheel.read(native)
    sets = X86_SETS if platform.machine() == "x86_64" else ("portable",)
    assert [name for name in sets if f"{name}\0".encode() not in library] == []


@pytest.mark.parametrize("route", ["from_sdists", "from_wheels", "from_git"])
def test_an_install_serves_the_real_model_and_passes_the_checks(route, request, tmp_path):
    installed = request.getfixturevalue(route)
    script = "import engine, engine_cuda; print(engine.__file__); print(engine_cuda.__file__)"
    for file in installed.run("python", "-c", script).splitlines():
        assert Path(file).resolve().is_relative_to(installed.site.resolve())
    installed.run("python", "-m", "pip", "check")
    report = json.loads(installed.run("engine", "doctor", "--json"))
    statuses = {each["name"]: each["status"] for each in report["platforms"]}
    assert statuses in [{"cpu": "usable", "cuda": status} for status in ("absent", "hidden")]

    (tmp_path / "chat.jinja").write_text(CHATML)
    command = [installed.folder / "bin/engine", "serve", GPT2, "--port", "0"]
    command += ["--chat-template", "chat.jinja"]
    with (tmp_path / "log").open("w") as log:
        process = subprocess.Popen(command, cwd=tmp_path, env=ENVIRONMENT, stdout=log, stderr=log)
    try:
        with Server(process, tmp_path / "log").http as http:
            messages = [{"role": "user", "content": "Name a city."}]
            messages.append({"role": "assistant", "content": "The French capital city of"})
            body = {"model": GPT2, "messages": messages, "temperature": 0, "max_tokens": 16}
            body["continue_final_message"] = True
            reply = http.post("/v1/chat/completions", json=body).raise_for_status().json()
            assert "Paris" in reply["choices"][0]["message"]["content"]
            assert http.get("/").raise_for_status().headers["content-type"].startswith("text/html")
    finally:
        process.kill()
        process.wait()
    installed.run("engine", "plugin", "check", "cpu")


@pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs x86-64 and Debian's qemu-user",
)
def test_the_wheel_runs_on_the_oldest_cpus(from_wheels, tiny_llama):
    def emulate(cpu, script):
        python = from_wheels.folder / "bin/python"
        return run("qemu-x86_64", "-cpu", cpu, python, "-c", script, cwd=from_wheels.folder).split()

    kernels = """
from engine_cpu._native import Format, Pool, Program, kernel_sets
for kernels in kernel_sets():
    program = Program(kernels, Pool(2))
    for format in Format.float32, Format.bfloat16, Format.Q8_0:
        program.multiply_peak(format, 1e6)
    program.run()
    print(kernels.name)
"""
    assert emulate("Opteron_G1", kernels) == ["portable"]  # The first x86-64: nothing after SSE2.

    model = f"""
from engine import LLM, SamplingParams
with LLM({str(tiny_llama)!r}, skip_tokenizer_init=True, quantization="int8") as llm:
    (result,) = llm.generate([list(range(40))], SamplingParams(max_tokens=3, ignore_eos=True))
    print(len(result.outputs[0].token_ids))
"""
    assert emulate("Nehalem", model) == ["3"]  # The oldest that NumPy's own wheels run on.
