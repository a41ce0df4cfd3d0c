"""Putting images into a prompt: each one's placeholder becomes the tokens of its tiles."""

import hashlib
import math
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy import ndarray

from engine.inputs.errors import RequestError
from engine.inputs.image_sizes import token_grid
from engine.inputs.image_urls import ImageUrls, is_remote
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.decoder.vision import Style, VisionSpec
from engine.models.families.vision import image_limit
from engine.models.towers.tower import Grid
from engine.plugin import Config, EngineError
from engine.plugin.plan import POSITION_OFFSETS
from engine.scheduler import ImageSpan

_LARGEST_IMAGES = 2  # A prompt has no more pixels than this many images of --max-image-pixels.
DECODERS = 4
"""Images that are decoded at once. Each may take hundreds of megabytes."""
_AROUND = "<fake_token_around_image>"
_LOW_DETAIL = 4  # With `detail` low, an image has at most this part of the tokens that it may have.
# The tokens around an image's own, as the tokenizer's files call them and as they usually read.
_MARKS: dict[Style, dict[str, str]] = {
    "gemma3": {"boi_token": "<start_of_image>", "eoi_token": "<end_of_image>"},
    "gemma4": {"boi_token": "<|image>", "eoi_token": "<image|>"},
    "pixtral": {"image_break_token": "[IMG_BREAK]", "image_end_token": "[IMG_END]"},
}


class ImagePrompts:
    """It may be used from any thread."""

    def __init__(self, spec: VisionSpec, tokenizer: ModelTokenizer, config: Config) -> None:
        self._spec = spec
        self._urls = ImageUrls(config.allowed_media_domains)
        self._decoding = threading.Semaphore(DECODERS)
        self._max_pixels = config.max_image_pixels
        self._max_images = image_limit(config)
        self._token = tokenizer.decode([spec.image_token])
        style = spec.preparation.style
        self._marks = [tokenizer.named_tokens.get(*each) for each in _MARKS.get(style, {}).items()]
        self._placeholder = self._marks[0] if style == "gemma3" else self._token
        special = {spec.image_token, tokenizer.token_id(self._placeholder)} <= tokenizer.special_ids
        if not special or None in map(tokenizer.token_id, self._marks):
            tokens = ", ".join(map(repr, [self._token, *self._marks]))
            raise EngineError(
                f"The model's image tokens ({spec.image_token}: {tokens}) are not special tokens "
                "of its tokenizer. Check that its files belong together."
            )

    def expand(self, text: str, images: list[Any]) -> tuple[str, list[ndarray]]:
        """The text with every image's tokens in place, and the tiles in their order."""
        if len(images) > self._max_images:
            raise RequestError(
                f"The prompt has {len(images):,} images and the limit is {self._max_images}. Send "
                "fewer, or raise --limit-mm-per-prompt.",
                "prompt",
            )
        first, *rest = text.split(self._placeholder)
        if len(rest) != len(images):
            raise RequestError(
                f"The prompt has {len(images)} images but {len(rest)} of {self._placeholder}. "
                "Write that once where each image belongs.",
                "prompt",
            )
        pieces, tiles = [first], []
        sources: Iterable[Any] = self._within_limits(images)
        # Downloads are large, and are held one at a time. Other images are all checked first.
        if not any(is_remote(_source(image)) for image in images):
            sources = list(sources)
        for index, (image, source, after) in enumerate(zip(images, sources, rest, strict=True)):
            with _blaming(index):
                detail = image.get("detail") if isinstance(image, Mapping) else None
                rows, whole = self._tiles(source, detail)
            tiles += [*(tile for row in rows for tile in row), whole]
            pieces += [self._tokens([len(row) for row in rows], whole), after]
        return "".join(pieces), tiles

    def spans(
        self, ids: list[int], tiles: list[ndarray], salt: str
    ) -> tuple[list[ImageSpan], dict[str, ndarray]]:
        """Where the tiles are, and the token inputs that they bring."""
        spec, grids = self._spec, list(map(self._spec.tower.grid, tiles))
        places = np.flatnonzero(np.array(ids) == spec.image_token)
        ends = np.cumsum(list(map(math.prod, grids)))
        if len(places) != ends[-1]:
            raise RequestError(
                f"The prompt has {self._token} outside of its images. Remove it.", "prompt"
            )
        spans, whole = [], bool(spec.both_ways)
        for own, tile in zip(np.split(places, ends[:-1]), tiles, strict=True):
            digest = hashlib.sha256(f"{tile.shape}".encode())
            digest.update(tile.data)
            digest.update(salt.encode())  # It keeps the cache of encoder outputs apart too.
            start, stop = int(own[0]), int(own[-1]) + 1
            spans.append(ImageSpan(start, stop - start, digest.digest(), tile, whole))
        if spec.preparation.style == "qwen":
            return spans, _position_offsets(spans, grids, len(ids))
        return spans, {"lookahead": _lookahead(spans, len(ids))} if whole else {}

    def _within_limits(self, images: list[Any]) -> Iterator[Any]:
        """Each image's source, undecoded, once its pixels have been counted."""
        from PIL.Image import Image

        from engine.inputs.image_tiles import count_pixels

        sources = self._urls.read_each(map(_source, images))
        pixels, limit = 0, _LARGEST_IMAGES * self._max_pixels
        for index in range(len(images)):
            with _blaming(index):
                if not isinstance(source := next(sources), bytes | ndarray | Image):
                    raise RequestError("must be a Pillow image, an array, a file's bytes or a URL.")
                if (pixels := pixels + count_pixels(source, self._max_pixels)) > limit:
                    raise RequestError(
                        f"brings the prompt to {pixels:,} pixels, and the limit for all of its "
                        f"images is {limit:,}. Scale them down, or raise --max-image-pixels, which "
                        "is half of that."
                    )
            yield source

    def _tiles(self, image: Any, detail: object) -> tuple[list[list[ndarray]], ndarray]:
        from engine.inputs.image_tiles import cut_tiles, upright_rgb

        how = self._spec.preparation
        if detail not in (None, "auto", "low", "high", "original"):
            raise RequestError("has a `detail` that is not auto, low, high or original.")
        with self._decoding:
            rgb = upright_rgb(image, self._max_pixels)
            if how.tile_size:
                return cut_tiles(rgb, how, how.tile_size, how.split and detail != "low")
            most = max(how.most_tokens // _LOW_DETAIL, 1) if detail == "low" else how.most_tokens
            side = self._spec.tower.token_size
            rows, columns = token_grid(rgb.height, rgb.width, how, side, most)
            return [], np.asarray(rgb.resize((columns * side, rows * side), how.resample))

    def _tokens(self, widths: list[int], whole: ndarray) -> str:
        """The text for an image that has rows of this many tiles, and then this one."""
        height, width = self._spec.tower.grid(whole)
        tile = self._token * (height * width)
        match self._spec.preparation.style:
            case "qwen":
                return tile
            case "gemma3":
                return f"\n\n{tile.join(self._marks)}\n\n"
            case "gemma4":
                return tile.join(self._marks)
            case "pixtral":
                between, end = self._marks
                return between.join([self._token * width] * height) + end
        lines = [
            "".join(f"{_AROUND}<row_{row}_col_{column + 1}>{tile}" for column in range(width))
            for row, width in enumerate(widths, 1)
        ]
        last = f"{_AROUND}<global-img>{tile}{_AROUND}"
        return "\n".join([*lines, "", last]) if lines else last


def _lookahead(spans: list[ImageSpan], length: int) -> ndarray:
    later = np.zeros(length, np.int32)
    for span in spans:
        later[span.start : span.start + span.length] = np.arange(span.length)[::-1]
    return later


def _position_offsets(spans: list[ImageSpan], grids: list[Grid], length: int) -> dict[str, ndarray]:
    """An image's tokens share a time, and have their rows and columns added to it on the other
    axes. The text after it goes on from the largest of those. The last column is a reply's."""
    offsets, lag = np.zeros((3, length + 1), np.int32), 0
    for (start, count, *_), grid in zip(spans, grids, strict=True):
        within = np.indices((1, *grid)).reshape(3, count)
        offsets[:, start : start + count] = within - np.arange(count) - lag
        lag += count - max(grid)
        offsets[:, start + count :] = -lag
    return dict(zip(POSITION_OFFSETS, offsets, strict=True))


def listed_images(parts: Mapping[str, Any]) -> list[Any]:
    media = parts.get("multi_modal_data", {})
    if not isinstance(media, Mapping) or set(media) - {"image"}:
        raise RequestError('`multi_modal_data` must be {"image": one, or a list}.', "prompt")
    images = media.get("image", [])
    return list(images) if isinstance(images, list | tuple) else [images]


def needs_download(parts: Mapping[str, Any]) -> bool:
    return any(is_remote(_source(image)) for image in listed_images(parts))


@contextmanager
def _blaming(index: int) -> Iterator[None]:
    try:
        yield
    except RequestError as error:
        raise RequestError(f"Image {index} {error}", "prompt") from None


def _source(image: Any) -> Any:
    return image.get("url") if isinstance(image, Mapping) else image
