"""Random matrices in the forms that checkpoints store."""

import torch

from engine.plugin import Blocks, Minifloats

# Weights and bytes in a block, and where its float16 numbers start.
GGUF = {
    "Q4_1": (32, 20, [0, 2]),
    "Q4_0": (32, 18, [0]),
    "Q8_0": (32, 34, [0]),
    "Q5_0": (32, 22, [0]),
    "Q5_1": (32, 24, [0, 2]),
    "Q2_K": (256, 84, [80, 82]),
    "Q3_K": (256, 110, [108]),
    "Q4_K": (256, 144, [0, 2]),
    "Q5_K": (256, 176, [0, 2]),
    "Q6_K": (256, 210, [208]),
    "IQ4_NL": (32, 18, [0]),
    "IQ4_XS": (256, 136, [0]),
    "GGUF MXFP4": (32, 17, []),
}
# Those that only the CPU computes from.
RARER = {
    "IQ1_S": (256, 50, [0]),
    "IQ1_M": (256, 56, []),
    "IQ2_XXS": (256, 66, [0]),
    "IQ2_XS": (256, 74, [0]),
    "IQ2_S": (256, 82, [0]),
    "IQ3_XXS": (256, 98, [0]),
    "IQ3_S": (256, 110, [0]),
}
KINDS = ["FP8 blocks", "FP8 spans", "FP8 rows", "MXFP4", "NVFP4", *GGUF]


def random_stored(kind, outputs, inputs, device="cpu"):
    generator = torch.Generator(device).manual_seed(0)

    def integers(low, high, *shape):
        return torch.randint(
            low, high, shape, generator=generator, dtype=torch.uint8, device=device
        )

    def scales(*shape):
        return (torch.rand(shape, generator=generator, device=device) + 0.5) / 1024

    shape = outputs, inputs
    if kind in GGUF | RARER:
        weights, size, halves = (GGUF | RARER)[kind]
        data = integers(0, 256, outputs, inputs // weights, size)
        for start in halves:
            signs = integers(0, 2, *data.shape[:2], 1) * 2.0 - 1
            data[..., start : start + 2] = (scales(*signs.shape) * signs).half().view(torch.uint8)
        if kind == "GGUF MXFP4":
            data[..., 0] = integers(118, 124, *data.shape[:2])
        if kind == "IQ1_M":  # The top nibble of its factor.
            data[..., -1] = data[..., -1] & 15 | 0x10
        return Blocks(kind.split()[-1], shape, data.flatten(1))
    if kind.startswith("FP8"):
        values = integers(0, 127, *shape) | integers(0, 2, *shape) << 7
        each = scales(outputs, 1 if kind == "FP8 rows" else -(-inputs // 128))
        if kind == "FP8 blocks":
            each = each[::128].repeat_interleave(128, dim=0)[:outputs]
        return Minifloats("FP8", shape, values, each)
    values = integers(0, 256, outputs, inputs // 2)
    if kind == "MXFP4":
        return Minifloats(kind, shape, values, integers(118, 124, outputs, inputs // 32))
    return Minifloats(kind, shape, values, integers(0, 127, outputs, inputs // 16), scales(outputs))
