"""From an image as people have it to the square RGB tiles that an encoder takes."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
from numpy import ndarray
from PIL import Image, ImageOps, UnidentifiedImageError

from engine.inputs.errors import RequestError
from engine.models.decoder.vision import Preparation

_FORMATS = ("JPEG", "PNG", "WEBP", "GIF", "BMP", "TIFF")
_LONGEST_EDGE = 4096
# A file of a few kilobytes can pass the limit on pixels and still cost gigabytes, or hours.
_MAX_EDGE = 65_535  # JPEG's own. Resizing takes about 50 bytes for each pixel of an edge.
_MAX_SCANS = 1000  # Each is a pass over a progressive JPEG, which usually has ten.
_BAND_PIXELS = 1 << 20

Source = bytes | ndarray | Image.Image


def count_pixels(source: Source, max_pixels: int) -> int:
    """A file's are in its header, so nothing is decoded."""
    with _named_faults():
        return math.prod(_opened(source, max_pixels).size)


def upright_rgb(source: Source, max_pixels: int) -> Image.Image:
    """What a viewer would show: turned as EXIF says, on white, and an animation's first frame.

    No more than two copies of a file's pixels exist at once.
    """
    with _named_faults():
        image = _opened(source, max_pixels)
        if image is source:  # The caller's own must not change.
            image = ImageOps.exif_transpose(image)
        else:
            ImageOps.exif_transpose(image, in_place=True)
        if image.mode == "RGB" and not image.has_transparency_data:
            return image
        rgb, rows = Image.new("RGB", image.size), max(_BAND_PIXELS // image.width, 1)
        for top in range(0, image.height, rows):
            band = image.crop((0, top, image.width, min(top + rows, image.height)))
            rgb.paste(_on_white(band), (0, top))
        return rgb


def _opened(source: Source, max_pixels: int) -> Image.Image:
    if isinstance(source, bytes):
        image: Image.Image = Image.open(io.BytesIO(source), formats=_FORMATS)  # The header.
        if image.format in ("JPEG", "MPO") and source.count(b"\xff\xda") > _MAX_SCANS:
            raise RequestError(f"has more than {_MAX_SCANS:,} scans. Save it again.")
    elif isinstance(source, Image.Image):
        image = source
    elif source.dtype == np.uint8:
        image = Image.fromarray(source)
    else:
        raise RequestError(f"is an array of {source.dtype}, whose range is unknown. Use uint8.")
    if not 0 < (pixels := image.width * image.height) <= max_pixels:
        raise RequestError(
            f"has {pixels:,} pixels, and the limit is {max_pixels:,}. Scale it down, or raise "
            "--max-image-pixels."
        )
    if max(image.size) > _MAX_EDGE:
        raise RequestError(f"has an edge of more than {_MAX_EDGE:,} pixels. Scale it down.")
    if image.mode == "F":
        raise RequestError("has floating-point pixels, whose range is unknown. Use 8 bits.")
    return image


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode.startswith("I"):  # Pillow's own conversion would clip 16 bits at 255.
        image = Image.fromarray((np.asarray(image).clip(0, 65535) >> 8).astype(np.uint8))
    if image.has_transparency_data:
        white = Image.new("RGBA", image.size, "white")
        image = Image.alpha_composite(white, image.convert("RGBA"))
    return image.convert("RGB")


@contextmanager
def _named_faults() -> Iterator[None]:
    try:
        yield
    except RequestError:
        raise
    except Image.DecompressionBombError:
        raise RequestError("has more pixels than Pillow opens. Scale it down.") from None
    except UnidentifiedImageError:
        raise RequestError(f"is not a {', '.join(_FORMATS)} image. Convert it to one.") from None
    except Exception as error:  # A decoder may raise anything.
        raise RequestError(f"cannot be decoded ({error!s:.100}). Save it again.") from None


def cut_tiles(
    image: Image.Image, how: Preparation, side: int, split: bool
) -> tuple[list[list[ndarray]], ndarray]:
    """Rows of tiles, if it is split, and the whole image as one tile. Each is [side, side, 3].

    Every resizing and rounding is one that the model was trained with.
    """

    def fit(long: int, short: int) -> Image.Image:
        return image.resize(
            (long, short) if image.width >= image.height else (short, long), how.resample
        )

    def short_edge(long: int, size: tuple[int, int]) -> int:
        ratio = size[0] / size[1]
        return int(long / ratio if ratio >= 1 else long * ratio)

    if long := how.longest_edge:
        short = short_edge(long, image.size)
        short = max(short + short % 2, 1)
        if long > _LONGEST_EDGE:
            size = (long, short) if image.width >= image.height else (short, long)
            long, short = _LONGEST_EDGE, max(short_edge(_LONGEST_EDGE, size), 1)
        image = fit(long, short)
    rows: list[list[ndarray]] = []
    if split and max(image.size) > side:
        long = math.ceil(max(image.size) / side) * side
        image = fit(long, max(math.ceil(short_edge(long, image.size) / side), 1) * side)
        pixels = np.asarray(image)
        rows = [
            [tile.copy() for tile in np.hsplit(row, image.width // side)]
            for row in np.vsplit(pixels, image.height // side)
        ]
    return rows, np.asarray(image.resize((side, side), how.resample))
