import platform
import shutil
import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from engine import EngineError
from engine_cpu._native import kernel_sets
from tests.support.steps import score, start

HERE = [kernels.name for kernels in kernel_sets()]
WIDTHS = {
    "float32": {"dtype": "float32"},
    "bfloat16": {"dtype": "bfloat16"},
    "float16": {"dtype": "float16"},
    "int8": {"dtype": "bfloat16", "quantization": "int8"},
    "int4": {"dtype": "bfloat16", "quantization": "int4"},
}
CHECK = [sys.executable, "-m", "engine", "plugin", "check", "cpu"]
needs_qemu = pytest.mark.skipif(
    platform.machine() != "x86_64" or not shutil.which("qemu-x86_64"),
    reason="needs x86-64 and Debian's qemu-user",
)


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize(
    "isa", [HERE[0], *(pytest.param(each, marks=pytest.mark.slow) for each in HERE[1:])]
)
def test_each_set_is_batch_invariant_and_agrees_with_the_portable_one(tiny_llama, isa, width):
    rng = np.random.default_rng(2)
    tokens, other = (rng.integers(300, size=length).tolist() for length in (600, 90))

    def scores(isa, threads, sequences, chunk):
        settings = {"cpu_isa": isa, "cpu_threads": threads, **WIDTHS[width]}
        with closing(start(tiny_llama, **settings)) as executor:
            assert executor.notes["kernels"].startswith(f"{isa} on {threads} thread")
            return score(executor, sequences, chunk)[-1]

    whole = scores(isa, 1, [tokens], 128)
    np.testing.assert_array_equal(whole, scores(isa, 2, [tokens], 1))
    np.testing.assert_array_equal(whole, scores(isa, 5, [other, tokens], 19))
    difference = np.abs(whole - scores("portable", 1, [tokens], 128)).mean()
    assert difference < {"float32": 1e-5, "float16": 1e-3}.get(width, 0.04)


def test_a_set_that_the_cpu_lacks_is_refused(tiny_llama):
    foreign = "neon_dotprod" if platform.machine() == "x86_64" else "avx2"
    with pytest.raises(EngineError, match=f"cannot run the {foreign} kernels.*portable"):
        start(tiny_llama, cpu_isa=foreign)


@pytest.mark.slow
@pytest.mark.parametrize("isa", HERE[1:])
def test_each_lesser_set_passes_the_conformance_kit(isa):
    flags = [f"--cpu-isa={isa}", "--attention-backend=cpu"]
    flags += [f"--only={check}" for check in ("ops", "sampling", "attention")]
    result = subprocess.run(CHECK + flags, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr


@needs_qemu
@pytest.mark.parametrize(
    ("cpu", "sets"), [("Haswell", ["avx2", "portable"]), ("Nehalem", ["portable"])]
)
def test_an_older_cpu_is_offered_only_what_it_can_run(cpu, sets):
    script = (
        "from engine_cpu._native import *\n"
        "for kernels in kernel_sets():\n"
        "    program = Program(kernels, Pool(2))\n"
        "    program.multiply_peak(Format.Q8_0, 1e7)\n"
        "    program.run()\n"
        "    print(kernels.name)"
    )
    command = ["qemu-x86_64", "-cpu", cpu, sys.executable, "-c", script]
    assert subprocess.run(command, capture_output=True, text=True).stdout.split() == sets


@needs_qemu
@pytest.mark.slow
def test_the_avx2_kernels_use_no_later_instruction(tiny_llama):
    script = (
        "import sys\n"
        "from engine import LLM, SamplingParams\n"
        "params = SamplingParams(max_tokens=3, top_k=5, top_p=0.9, logprobs=2, ignore_eos=True)\n"
        f"for width in {list(WIDTHS.values())}:\n"
        "    with LLM(sys.argv[1], platform='cpu', skip_tokenizer_init=True, **width) as llm:\n"
        "        (result,) = llm.generate([list(range(40))], params)\n"
        "        print(len(result.outputs[0].token_ids))"
    )
    command = ["qemu-x86_64", "-cpu", "Haswell", sys.executable, "-c", script, tiny_llama]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.stdout.split() == ["3"] * len(WIDTHS), result.stderr
