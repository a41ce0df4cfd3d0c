"""An image's size in tokens against transformers' image processors, at the published settings."""

import math

import numpy as np
import pytest
from transformers.models.gemma4 import image_processing_pil_gemma4 as gemma
from transformers.models.pixtral import image_processing_pil_pixtral as pixtral
from transformers.models.qwen2_vl import image_processing_pil_qwen2_vl as qwen

from engine.inputs.image_sizes import token_grid
from engine.models.decoder.vision import Preparation

AREA = (256**2, 2048**2)


def pixtrals(height, width):
    image = np.broadcast_to(np.uint8(0), (3, height, width))
    return pixtral.get_resize_output_image_size(image, 1540, 28, "channels_first")


# Our settings, a token's edge, and their function.
STYLES = {
    "qwen": (
        Preparation("qwen", 3, (), (), 4096, area=AREA),
        32,
        lambda height, width: qwen.smart_resize(height, width, 32, *AREA),
    ),
    "pixtral": (Preparation("pixtral", 3, (), (), 55**2, longest_edge=1540), 28, pixtrals),
    "gemma4": (
        Preparation("gemma4", 3, (), (), 280),
        48,
        lambda height, width: gemma.get_aspect_ratio_preserving_size(height, width, 16, 2520, 3),
    ),
}
SIZES = [
    *np.exp(np.random.default_rng(0).uniform(0, 9, (2000, 2))).astype(int).tolist(),
    *[(1, 1), (1, 65_535), (65_535, 1), (1080, 1920), (3024, 4032), (1540, 1540), (48, 80)],
]


@pytest.mark.parametrize("style", STYLES)
def test_grids_are_those_of_the_models_own_processor(style):
    (how, side, theirs), compared = STYLES[style], 0
    for height, width in SIZES:
        if style == "gemma4" or max(height, width) <= 200 * min(height, width):  # Or they refuse.
            rows, columns = token_grid(height, width, how, side, how.most_tokens)
            assert (rows * side, columns * side) == theirs(height, width), (height, width)
            compared += 1
    assert compared > 1500


@pytest.mark.parametrize("style", STYLES)
def test_no_shape_passes_a_limit_on_tokens_or_comes_to_none(style):
    how, side, _ = STYLES[style]
    for most in (1, 7, 64, how.most_tokens):
        counts = [math.prod(token_grid(*size, how, side, most)) for size in SIZES]
        assert min(counts) >= 1
        assert 0.99 * most < max(counts) <= most
