"""Random matrices in the forms that checkpoints store, each under a name for the report."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from engine.plugin import Blocks, Minifloats, Quantized
from engine_conformance.case import NotRun

_INPUTS = 288  # An odd number of groups of 32, and no whole number of FP8's blocks.


def quantized_matrices(outputs: int, quick: bool) -> dict[str, Quantized]:
    random = torch.Generator().manual_seed(outputs)
    groups = outputs, _INPUTS // 32

    def whole(low: int, high: int, shape: tuple[int, int] = groups) -> Tensor:
        return torch.randint(low, high + 1, shape, generator=random).float()

    scales = whole(64, 255) / 2**14  # float16 and bfloat16 hold these exactly.
    nibbles, octets = (whole(*span, (outputs, _INPUTS)).byte() for span in ((0, 15), (96, 160)))
    matrices = {"4 bits with zero points": Quantized(4, nibbles, scales, whole(0, 15))}
    if quick:
        return matrices
    signed = scales * (2 * whole(0, 1) - 1)
    every_byte = whole(0, 255, (outputs, _INPUTS)).byte()
    return matrices | {
        "symmetric 4 bits": Quantized(4, nibbles, signed, whole(8, 8)),
        "4 bits with zero points up to 16": Quantized(4, nibbles, scales, whole(1, 16)),
        "4 bits with any zero points": Quantized(4, nibbles, scales, whole(0, 1500) / 100),
        "4 bits with float32 scales": Quantized(4, nibbles, scales * 1.0003, whole(8, 8)),
        "symmetric 8 bits": Quantized(8, every_byte, signed, whole(128, 128)),
        "8 bits with zero points": Quantized(8, octets, scales, whole(112, 144)),
    }


def stored_matrices(kind: str, outputs: int, inputs: int = 0) -> dict[str, Blocks | Minifloats]:
    """Every form in which core may give this kind."""
    random = torch.Generator().manual_seed(outputs)
    shape = outputs, inputs or _INPUTS

    def octets(columns: int, low: int = 0, high: int = 255) -> Tensor:
        return torch.randint(low, high + 1, (outputs, columns), generator=random).byte()

    def factors(columns: int) -> Tensor:
        return (0.5 + torch.rand(outputs, columns, generator=random)) / 100

    if kind == "FP8":
        values = torch.randn(shape, generator=random).mul(30).to(torch.float8_e4m3fn)
        scales = {"blocks": factors(-(-shape[1] // 128)), "rows": factors(1)}
        bits = values.view(torch.uint8)
        return {f"FP8 in {by}": Minifloats("FP8", shape, bits, s) for by, s in scales.items()}
    if kind == "NVFP4":
        e4m3 = octets(shape[1] // 16, 0x30, 0x48)  # from 0.5 to 4
        return {kind: Minifloats("NVFP4", shape, octets(shape[1] // 2), e4m3, factors(1)[:, 0])}
    usable, weights = _usable_blocks(kind)
    count = -(-shape[1] // weights)
    chosen = usable[torch.randint(len(usable), (outputs, count), generator=random)].flatten(1)
    found: dict[str, Blocks | Minifloats] = {kind: Blocks(kind, (outputs, count * weights), chosen)}
    if kind == "MXFP4":
        e8m0 = octets(shape[1] // 32, 120, 124)
        found["MXFP4 as Minifloats"] = Minifloats("MXFP4", shape, octets(shape[1] // 2), e8m0)
    return found


@cache
def _usable_blocks(kind: str) -> tuple[Tensor, int]:
    """Some GGUF blocks, and the weights in each. Most bytes give huge or tiny ones, or NaN."""
    try:
        from gguf import GGML_QUANT_SIZES, GGMLQuantizationType
    except ImportError as error:  # The kit also runs in a vendor's bare environment.
        raise NotRun(f"it needs the gguf package ({error})") from error

    weights, size = GGML_QUANT_SIZES[GGMLQuantizationType[kind]]
    random = torch.Generator().manual_seed(0)
    drawn = torch.randint(256, (2**19 // weights, size), dtype=torch.uint8, generator=random)
    with np.errstate(all="ignore"):
        largest = Blocks(kind, (len(drawn), weights), drawn).unpack().abs().amax(dim=1)
    return drawn[(largest > 0.1) & (largest < 1)], weights
