"""The Arm kernels, cross-compiled and run under qemu-user."""

import shutil
import subprocess
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch

from engine.plugin import Blocks, Ops
from engine_cpu._native import Format
from engine_cpu.codebooks import codebook_of
from engine_cpu.device import CpuDevice
from engine_cpu.weights import layout_for
from tests.support.stored_weights import GGUF, RARER, random_stored

NATIVE = Path(__file__).parents[2] / "plugins/cpu/native"
COMPILER, QEMU = "aarch64-linux-gnu-g++", "qemu-aarch64"
TOKENS, VOCAB = 301, 333

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(
        not (shutil.which(COMPILER) and shutil.which(QEMU)),
        reason="needs Debian's g++-aarch64-linux-gnu and qemu-user",
    ),
]


@pytest.fixture(scope="module")
def program(tmp_path_factory):
    folder = tmp_path_factory.mktemp("arm")
    compile = [COMPILER, "-std=c++20", "-O2", "-ffp-contract=off", f"-I{NATIVE}"]
    kernels = [*compile, "-c", NATIVE / "kernels/kernels.cpp"]
    sets = {"portable": [], "neon_dotprod": ["-march=armv8.2-a+dotprod"]}
    builds = [
        subprocess.Popen([*kernels, f"-DISA={isa}", *flags, "-o", isa], cwd=folder)
        for isa, flags in sets.items()
    ]
    assert [build.wait() for build in builds] == [0, 0]
    sources = [NATIVE / f"{name}.cpp" for name in ("pool", "exchange", "dispatch")]
    sources.append(Path(__file__).with_name("block.cpp"))
    subprocess.run([*compile, "-static", *sources, *sets, "-o", "block"], cwd=folder, check=True)
    return folder / "block"


def reference(keys_only, table, qkv, gate_up, head, gains, angles):
    ops, ids = Ops(torch.float32, torch.device("cpu")), torch.arange(TOKENS)
    mixed = ops.rms_norm(table[ids], gains, 1e-5) @ qkv.T
    q, k, v = mixed.view(TOKENS, 8, 40).split([4, 2, 2], dim=1)
    q, k, v = (x.transpose(0, 1) for x in (ops.rope(q, ids, angles), ops.rope(k, ids, angles), v))
    k, v = (x.repeat_interleave(2, dim=0) for x in (k, k if keys_only else v))
    scores, behind = 2 * (0.15 * q @ k.mT / 2).tanh(), ids[:, None] - ids
    attended = scores.masked_fill((behind < 0) | (behind >= 70), -torch.inf).softmax(2) @ v
    return ops.gated_act("silu", attended.transpose(0, 1).flatten(1) @ gate_up.T) @ head.T


@pytest.mark.parametrize(("cpu", "isa"), [("max", "neon_dotprod"), ("cortex-a53", "portable")])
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
def test_a_block_matches_torch_and_is_batch_invariant(
    program, cpu, isa, format, tolerance, keys_only
):
    torch.manual_seed(0)
    shapes = (VOCAB, 72), (320, 72), (128, 160), (VOCAB, 64)
    matrices = [torch.randn(shape) / shape[1] ** 0.5 for shape in shapes]
    angles = torch.randn(TOKENS, 20)
    rest = torch.rand(72) + 0.5, torch.cat([angles.cos(), angles.sin()], dim=1)
    given = b"".join(tensor.numpy().tobytes() for tensor in (*matrices, *rest))

    def run(chunk, threads):
        command = [
            QEMU,
            "-cpu",
            cpu,
            program,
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


@pytest.mark.parametrize("cpu", ["max", "cortex-a53"])
@pytest.mark.parametrize("kind", [*GGUF, *(k for k in RARER if " " not in k), "FP8 spans", "NVFP4"])
def test_stored_bits_multiply_as_their_library_reads_them(program, cpu, kind):
    matrix = random_stored(kind, VOCAB, 512)
    if not isinstance(matrix, Blocks):
        matrix = replace(matrix, row_scales=None)
    fields = [matrix.data] if isinstance(matrix, Blocks) else [matrix.values, matrix.scales]
    words = [field.nbytes // VOCAB // 4 for field in fields]
    codebook = np.zeros(2048, np.uint32)
    if (entries := codebook_of(matrix.kind)) is not None:
        codebook[: len(entries)] = entries[:, 0]
    x = torch.randint(-127, 128, (19, 512), generator=torch.Generator().manual_seed(0)).float()
    x[:, ::32] = 127  # So quantising changes none of it.
    given = b"".join(np.asarray(each).tobytes() for each in (*fields, codebook, x))
    format = Format.fp8 if matrix.kind == "FP8" else Format[matrix.kind]

    def run(chunk):
        command = [QEMU, "-cpu", cpu, program, *map(str, (format.value, chunk, 2, *words, 0))]
        return subprocess.run(command, input=given, capture_output=True, check=True).stdout

    output = run(19)
    assert output == run(1)
    logits = torch.tensor(np.frombuffer(output, np.float32)).view(19, VOCAB)
    expected = x @ matrix.unpack().T
    assert (logits - expected).norm() / expected.norm() < 1e-5
