"""How close a result must be to the reference."""

import torch
from torch import Tensor

from engine_conformance.case import expect
from engine_conformance.checked_platform import Variant

# A few roundings in each dtype. Sums in float32 may be taken in any order, but TF32 is too coarse.
_TOLERANCE = {"float32": 1e-4, "float16": 4e-3, "bfloat16": 2.5e-2}
_INT8_ACTIVATIONS = 5e-2
_LEAST_ROW = 32  # A shorter row's own size says too little about its scale.


def tolerance(variant: Variant) -> float:
    """For one op. It follows the model's dtype, even where activations are wider."""
    return _TOLERANCE[variant.dtype] + (_INT8_ACTIVATIONS if variant.quantization else 0)


def model_tolerance(variant: Variant) -> float:
    """For the kit's whole model, over which errors add up."""
    return 3 * tolerance(variant)


def expect_close(name: str, got: Tensor, want: Tensor, tolerance: float) -> None:
    problem = mismatch(got, want, tolerance)
    expect(not problem, f"{name} {problem}")


def mismatch(got: Tensor, want: Tensor, tolerance: float) -> str | None:
    """Describe the worst error, if any is over `tolerance` times (|want| + its row's RMS)."""
    if got.shape != want.shape:
        return f"has shape {list(got.shape)}, not {list(want.shape)}"
    if not want.numel():
        return None
    got, want = got.cpu().double(), want.cpu().double()
    squares = want.nan_to_num(0, 0, 0).square().reshape(len(want), -1)
    mean = squares.mean(dim=1) if squares.shape[1] >= _LEAST_ROW else squares.mean()
    scale = want.abs() + mean.sqrt().reshape(-1, *[1] * (want.dim() - 1))
    errors = torch.where(got == want, 0, (got - want).abs() / scale).nan_to_num(torch.inf)
    if not (wrong := int((errors > tolerance).sum())):
        return None
    where = tuple(int(i) for i in torch.unravel_index(errors.argmax(), errors.shape))
    return (
        f"is {got[where]:.6g} at {list(where)}, not {want[where]:.6g} "
        f"({wrong:,} of {want.numel():,} values are out by more than {tolerance:.2g})"
    )
