"""Images as people have them, and their tiles against transformers' processor."""

import json
import struct
import zlib

import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from engine import EngineError, RequestError
from engine.inputs.image_tiles import cut_tiles, upright_rgb
from engine.models.checkpoint.checkpoint import Checkpoint
from engine.models.decoder.vision import Preparation
from engine.models.registry import model_spec
from tests.support.images import drawing, file_of, noise

PICTURE = drawing("square", (200, 30, 90), (48, 32))
PICTURE.paste("black", (0, 0, 8, 8))
GREY = PICTURE.convert("L")


def read(source):
    return np.asarray(upright_rgb(source, 10_000), int)


def see_through(mode):
    """The picture, with its white background as transparent black."""
    pixels = np.array(PICTURE.convert(mode))
    pixels[(pixels == 255).all(axis=-1)] = 0
    return Image.fromarray(pixels)


def turned(format):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown, it is turned a quarter clockwise.
    return file_of(PICTURE.rotate(90, expand=True), format, exif=exif, quality=100, subsampling=0)


FILES = {
    "rotated JPEG": (turned("JPEG"), PICTURE),
    "rotated PNG": (turned("PNG"), PICTURE),
    "alpha": (file_of(see_through("RGBA")), PICTURE),
    "grey with alpha": (file_of(see_through("LA")), GREY),
    "grey": (file_of(GREY, "JPEG", quality=100), GREY),
    "16 bits": (file_of(Image.fromarray(np.asarray(GREY, np.uint16) * 257)), GREY),
    "palette": (file_of(PICTURE.quantize()), PICTURE),
    "transparent GIF": (file_of(see_through("RGBA"), "GIF"), PICTURE),
    "CMYK": (file_of(PICTURE.convert("CMYK"), "JPEG", quality=100, subsampling=0), PICTURE),
    "WebP": (file_of(see_through("RGBA"), "WEBP", lossless=True), PICTURE),
    "animation": (file_of(PICTURE, save_all=True, append_images=[noise(48, 32)]), PICTURE),
    "BMP": (file_of(PICTURE, "BMP"), PICTURE),
    "TIFF": (file_of(PICTURE, "TIFF"), PICTURE),
    "array": (np.asarray(PICTURE), PICTURE),
}


@pytest.mark.parametrize("name", FILES)
def test_a_file_is_read_as_a_viewer_shows_it(name):
    source, shown = FILES[name]
    assert_allclose(read(source), np.asarray(shown.convert("RGB"), int), atol=4)


def claiming(width, height):
    """A PNG whose header alone says that it is this large."""
    data, header = file_of(PICTURE), b"IHDR" + struct.pack(">IIBBBBB", width, height, 8, 2, 0, 0, 0)
    return data[:12] + header + struct.pack(">I", zlib.crc32(header)) + data[33:]


def with_empty_scans(count):
    data = file_of(PICTURE, "JPEG", progressive=True)
    start = data.rindex(b"\xff\xda")
    return data[:-2] + data[start : start + 10] * count + data[-2:]


@pytest.mark.parametrize("size", [(64_000_000, 1), (1, 65_536)])
def test_a_thread_of_pixels_is_refused_unread(size):
    with pytest.raises(RequestError, match="edge of more than 65,535"):
        upright_rgb(claiming(*size), 64_000_000)


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (claiming(101, 100), "10,100 pixels, and the limit is 10,000"),
        (claiming(60_000, 60_000), "more pixels"),
        (file_of(noise(40, 40))[:900], "cannot be decoded"),
        (b"", "not a JPEG, PNG"),
        (b"<svg/>", "not a JPEG, PNG"),
        (file_of(PICTURE, "EPS"), "not a JPEG, PNG"),  # Pillow would run Ghostscript on it.
        (Image.new("F", (4, 4)), "floating-point"),
        (np.full((4, 4), 255, np.int32), "array of int32"),
        (with_empty_scans(1000), "more than 1,000 scans"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_file_is_refused_by_name(source, message):
    with pytest.raises(RequestError, match=message):
        read(source)


@pytest.mark.parametrize(("longest", "split"), [(96, True), (100, True), (32, True), (96, False)])
def test_tiles_are_those_of_transformers(longest, split):
    from transformers import Idefics3ImageProcessorPil

    theirs = Idefics3ImageProcessorPil(
        size={"longest_edge": longest},
        max_image_size={"longest_edge": 32},
        do_image_splitting=split,
        do_rescale=False,
        do_normalize=False,
    )
    how = Preparation("idefics3", 1, (), (), 16, 32, longest)
    for size in [(5, 5), (200, 67), (67, 200), (97, 96), (300, 7), (7, 300), (33, 100), (64, 96)]:
        rows, whole = cut_tiles(noise(*size), how, 32, split)
        expected = theirs([noise(*size)], input_data_format="channels_last")["pixel_values"][0]
        tiles = np.array([*(tile for row in rows for tile in row), whole])
        assert_array_equal(tiles.transpose(0, 3, 1, 2), expected)


@pytest.mark.parametrize("key", ["do_rescale", "do_normalize", "do_resize", "do_image_splitting"])
def test_a_switch_in_quotes_is_not_taken_for_true(tmp_path, key):
    text = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "vocab_size": 9}
    text |= {"num_attention_heads": 1, "max_position_embeddings": 8, "rms_norm_eps": 1e-6}
    config = {"architectures": ["Idefics3ForConditionalGeneration"], "text_config": text}
    config |= {"image_token_id": 1, "scale_factor": 1}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "preprocessor_config.json").write_text(json.dumps({key: "false"}))
    with pytest.raises(EngineError, match=f"{key} = 'false'.*true or false"):
        model_spec(Checkpoint(tmp_path))
