"""Kernels that this CPU cannot run: Arm's under qemu-user, and AVX-512's on AVX2."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from engine.plugin import Blocks, Ops
from engine_cpu._native import Format, kernel_sets
from engine_cpu.codebooks import codebook_of
from engine_cpu.device import CpuDevice
from engine_cpu.weights import layout_for
from tests.support.stored_weights import GGUF, RARER, random_stored

NATIVE = Path(__file__).parents[2] / "plugins/cpu/native"
COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
TOKENS, VOCAB = 301, 333

COMPILE = ["-std=c++20", "-O1", "-ffp-contract=off", "-Wno-psabi", f"-I{NATIVE}"]
PROGRAM = [NATIVE / "pool.cpp", NATIVE / "exchange.cpp", Path(__file__).with_name("block.cpp")]
ONLY_SET = """#include "kernel_set.h"
namespace engine::ISA { const KernelSet* kernels(); }
std::vector<const engine::KernelSet*> engine::kernel_sets() { return {ISA::kernels()}; }
"""

pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def arm_program(tmp_path_factory):
    if not (shutil.which(COMPILER) and shutil.which(QEMU)):
        pytest.skip("needs Debian's g++-aarch64-linux-gnu and qemu-user")
    folder = tmp_path_factory.mktemp("arm")
    sets = {"portable": [], "neon_dotprod": ["-march=armv8.2-a+dotprod"]}
    for isa, flags in sets.items():
        kernels = ["-c", NATIVE / "kernels/kernels.cpp", f"-DISA={isa}", *flags, "-o", isa]
        subprocess.run([COMPILER, *COMPILE, *kernels], cwd=folder, check=True)
    link = ["-static", *PROGRAM, NATIVE / "dispatch.cpp", *sets, "-o", "block"]
    subprocess.run([COMPILER, *COMPILE, *link], cwd=folder, check=True)
    return folder / "block"


@pytest.fixture(scope="module", params=["neon_dotprod", "portable", "avx512", "avx512_vnni"])
def emulated(request, tmp_path_factory):
    """A set's name, and the command that runs block.cpp on it."""
    isa, here = request.param, [kernels.name for kernels in kernel_sets()]
    if not isa.startswith("avx"):
        cpu = "cortex-a53" if isa == "portable" else "max"
        return isa, [QEMU, "-cpu", cpu, request.getfixturevalue("arm_program")]
    if isa in here or "avx2" not in here:
        pytest.skip("this CPU has the set itself, or lacks AVX2 to emulate it with")
    folder = tmp_path_factory.mktemp(isa)
    (folder / "only_set.cpp").write_text(ONLY_SET)
    compile = ["g++", *COMPILE, f"-DISA={isa}", "-mavx2", "-mfma", "-mf16c"]
    flags = ["-include", Path(__file__).with_name("wide_on_avx2.h")]
    flags += ["-DWITH_VNNI"] * isa.endswith("vnni")
    subprocess.run([*compile, *flags, "-c", NATIVE / "kernels/kernels.cpp"], cwd=folder, check=True)
    subprocess.run([*compile, *PROGRAM, "only_set.cpp", "kernels.o"], cwd=folder, check=True)
    return isa, [folder / "a.out"]


def reference(keys_only, table, qkv, gate_up, head, gains, angles):
    ops, ids = Ops(torch.float32, torch.device("cpu")), torch.arange(TOKENS)
    mixed = ops.rms_norm(table[ids], gains, 1e-5) @ qkv.T
    q, k, v = mixed.view(TOKENS, 8, 40).split([4, 2, 2], dim=1)
    q, k, v = (x.transpose(0, 1) for x in (ops.rope(q, ids, angles), ops.rope(k, ids, angles), v))
    k, v = (x.repeat_interleave(2, dim=0) for x in (k, k if keys_only else v))
    scores, behind = 2 * (0.15 * q @ k.mT / 2).tanh(), ids[:, None] - ids
    attended = scores.masked_fill((behind < 0) | (behind >= 70), -torch.inf).softmax(2) @ v
    return ops.gated_act("silu", attended.transpose(0, 1).flatten(1) @ gate_up.T) @ head.T


@pytest.mark.parametrize(
    ("format", "tolerance", "keys_only"),
    [
        ("float32", 1e-5, 0),
        ("float32", 1e-5, 1),
        ("bfloat16", 0.02, 1),
        ("float16", 1e-3, 0),
        ("float16", 1e-3, 1),
        ("int8", 0.04, 0),
        ("int4", 0.04, 0),
    ],
)
def test_a_block_matches_torch_and_is_batch_invariant(emulated, format, tolerance, keys_only):
    isa, program = emulated
    torch.manual_seed(0)
    shapes = (VOCAB, 72), (320, 72), (128, 160), (VOCAB, 64)
    matrices = [torch.randn(shape) / shape[1] ** 0.5 for shape in shapes]
    angles = torch.randn(TOKENS, 20)
    rest = torch.rand(72) + 0.5, torch.cat([angles.cos(), angles.sin()], dim=1)
    given = b"".join(tensor.numpy().tobytes() for tensor in (*matrices, *rest))

    def run(chunk, threads):
        command = [
            *program,
            *map(str, (layout_for(format, 72).value, chunk, threads, keys_only)),
        ]
        return subprocess.run(command, input=given, capture_output=True, check=True).stdout

    output = run(TOKENS, 1)
    assert output == run(1, 2) == run(7, 2)
    name, _, numbers = output.partition(b"\n")
    logits, best = torch.tensor(np.frombuffer(numbers, np.float32)).split([TOKENS * VOCAB, TOKENS])
    logits = logits.view(TOKENS, VOCAB)
    ops = CpuDevice("auto", 1).ops("float32")
    expected = reference(
        keys_only, *(ops.pack(matrix, format).unpack() for matrix in matrices), *rest
    )
    assert name.decode() == isa
    assert (logits - expected).norm() / expected.norm() < tolerance
    torch.testing.assert_close(best, logits.log_softmax(1).amax(1))


@pytest.mark.parametrize("kind", [*GGUF, *RARER, "FP8 spans", "NVFP4"])
def test_stored_bits_multiply_as_their_library_reads_them(emulated, kind):
    matrix = random_stored(kind, VOCAB, 512)
    if not isinstance(matrix, Blocks):
        matrix = replace(matrix, row_scales=None)
    fields = [matrix.data] if isinstance(matrix, Blocks) else [matrix.values, matrix.scales]
    words = [field.nbytes // VOCAB // 4 for field in fields]
    codebook = np.zeros(2048, np.uint32)
    if (entries := codebook_of(matrix.kind)) is not None:
        codebook[: len(entries)] = entries[:, 0]
    x = torch.randint(-127, 128, (19, 512), generator=torch.Generator().manual_seed(0)).float()
    x[:, ::32], x[:, 1::2] = 127, 0  # So quantising changes none of it.
    x[10:] = x[10:].roll(1, 1)
    given = b"".join(np.asarray(each).tobytes() for each in (*fields, codebook, x))
    format = Format.fp8 if matrix.kind == "FP8" else Format[matrix.kind]

    def run(chunk):
        command = [*emulated[1], *map(str, (format.value, chunk, 2, *words, 0))]
        return subprocess.run(command, input=given, capture_output=True, check=True).stdout

    output = run(19)
    assert output == run(1)
    logits = torch.tensor(np.frombuffer(output, np.float32)).view(19, VOCAB)
    expected = x @ matrix.unpack().T
    assert (logits - expected).norm() / expected.norm() < 1e-5
