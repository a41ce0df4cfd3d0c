"""The pixels that one prompt may have decoded, and the memory that they take."""

import subprocess
import sys

import numpy as np
import pytest
from numpy.testing import assert_array_equal
from PIL import Image, ImageFile

from engine import LLM, RequestError, SamplingParams
from engine.inputs import image_tiles
from tests.support.images import file_of, noise, question, save_tiny_vlm

ONE_TOKEN = SamplingParams(max_tokens=1)


@pytest.fixture(scope="module")
def vlm(tmp_path_factory):
    return save_tiny_vlm(tmp_path_factory.mktemp("vlm"), "gemma3")


def test_eight_of_the_largest_files_are_refused_before_any_is_decoded(vlm, monkeypatch):
    largest, decoded = file_of(Image.new("1", (8000, 8000))), []
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda image: decoded.append(image))
    with (
        LLM(vlm, kv_cache_memory_bytes="4M") as llm,
        pytest.raises(RequestError, match=r"Image 2 .* 192,000,000 pixels.* is 128,000,000"),
    ):
        llm.chat(question(*[largest] * 8), ONE_TOKEN)
    assert not decoded


def test_the_advice_for_too_many_pixels_works(vlm):
    chat = question(file_of(noise(10, 10)), noise(10, 10), np.zeros((10, 10, 3), np.uint8))
    with (
        LLM(vlm, kv_cache_memory_bytes="4M", max_image_pixels=149) as llm,
        pytest.raises(RequestError, match=r"300 pixels.* raise --max-image-pixels, which is half"),
    ):
        llm.chat(chat, ONE_TOKEN)
    with LLM(vlm, kv_cache_memory_bytes="4M", max_image_pixels=150) as llm:
        assert llm.chat(chat, ONE_TOKEN)[0].finished


@pytest.mark.parametrize("mode", ["RGBA", "LA", "P", "RGB"])
def test_an_image_that_is_converted_in_bands_is_the_image_converted_whole(mode, monkeypatch):
    monkeypatch.setattr(image_tiles, "_BAND_PIXELS", 100)
    pixels = np.random.default_rng(0).integers(0, 256, (37, 30, 4), np.uint8)
    image = Image.fromarray(pixels).convert(mode)
    if mode == "RGB":
        image.info["transparency"] = image.getpixel((5, 20))
    white = Image.new("RGBA", image.size, "white")
    expected = Image.alpha_composite(white, image.convert("RGBA")).convert("RGB")
    for source in (image, file_of(image)):
        assert_array_equal(image_tiles.upright_rgb(source, 10_000), expected)


_MEASURE = """
import pathlib, re, sys
from engine.inputs.image_tiles import upright_rgb

def kib(name):
    return int(re.search(name + r":\\s*(\\d+)", pathlib.Path("/proc/self/status").read_text())[1])

data, before = sys.stdin.buffer.read(), kib("VmRSS")
upright_rgb(data, 10**8)
print(1024 * (kib("VmHWM") - before))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("mode", ["RGBA", "I;16"])
def test_decoding_holds_no_more_than_two_copies_of_an_image(mode):
    exif = Image.Exif()
    exif[0x0112] = 6  # It is turned too.
    data = file_of(Image.new(mode, (6000, 6000)), exif=exif, compress_level=1)
    done = subprocess.run([sys.executable, "-c", _MEASURE], input=data, capture_output=True)
    assert int(done.stdout) < 2.5 * 4 * 6000 * 6000, done.stderr
