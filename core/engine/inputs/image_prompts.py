"""Putting images into a prompt: each one's placeholder becomes the tokens of its tiles."""

import hashlib
import threading
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import numpy as np
from numpy import ndarray

from engine.inputs.errors import RequestError
from engine.inputs.image_urls import ImageUrls, is_remote
from engine.inputs.tokenizer import ModelTokenizer
from engine.models.decoder.vision import VisionSpec
from engine.plugin import Config, EngineError
from engine.scheduler import ImageSpan

_MAX_IMAGES = 8
_LARGEST_IMAGES = 2  # A prompt has no more pixels than this many images of --max-image-pixels.
DECODERS = 4
"""Images that are decoded at once. Each may take hundreds of megabytes."""
_AROUND = "<fake_token_around_image>"


class ImagePrompts:
    """It may be used from any thread."""

    def __init__(self, spec: VisionSpec, tokenizer: ModelTokenizer, config: Config) -> None:
        self._spec = spec
        self._urls = ImageUrls(config.allowed_media_domains)
        self._decoding = threading.Semaphore(DECODERS)
        self._max_pixels = config.max_image_pixels
        self._max_images = _image_limit(config.limit_mm_per_prompt or {})
        self._token = tokenizer.decode([spec.image_token])
        self._placeholder = self._token
        if spec.preparation.style == "gemma3":
            self._placeholder = tokenizer.named_tokens.get("boi_token", "<start_of_image>")
            self._closer = tokenizer.named_tokens.get("eoi_token", "<end_of_image>")
        if {spec.image_token, tokenizer.token_id(self._placeholder)} - tokenizer.special_ids:
            raise EngineError(
                f"The model's image tokens ({spec.image_token} and {self._placeholder!r}) are not "
                "special tokens of its tokenizer. Check that its files belong together."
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
            pieces += [self._tokens([len(row) for row in rows]), after]
        return "".join(pieces), tiles

    def spans(
        self, ids: list[int], tiles: list[ndarray], salt: str
    ) -> tuple[list[ImageSpan], dict[str, ndarray]]:
        """Where the tiles are, and the token inputs that they bring."""
        spec, length = self._spec, self._spec.tower.tokens
        places = np.flatnonzero(np.array(ids) == spec.image_token)
        if len(places) != length * len(tiles):
            raise RequestError(
                f"The prompt has {self._token} outside of its images. Remove it.", "prompt"
            )
        spans = []
        for start, tile in zip(places[::length].tolist(), tiles, strict=True):
            digest = hashlib.sha256(tile.data)
            digest.update(salt.encode())  # It keeps the cache of encoder outputs apart too.
            spans.append(ImageSpan(start, length, digest.digest(), tile, spec.both_ways))
        if not spec.both_ways:
            return spans, {}
        lookahead = np.zeros(len(ids), np.int32)
        lookahead[places] = np.tile(np.arange(length)[::-1], len(tiles))
        return spans, {"lookahead": lookahead}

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
            return cut_tiles(rgb, how, self._spec.tower.tile_size, how.split and detail != "low")

    def _tokens(self, widths: list[int]) -> str:
        """The text for an image that has rows of this many tiles."""
        tile = self._token * self._spec.tower.tokens
        if self._spec.preparation.style == "gemma3":
            return f"\n\n{self._placeholder}{tile}{self._closer}\n\n"
        lines = [
            "".join(f"{_AROUND}<row_{row}_col_{column + 1}>{tile}" for column in range(width))
            for row, width in enumerate(widths, 1)
        ]
        whole = f"{_AROUND}<global-img>{tile}{_AROUND}"
        return "\n".join([*lines, "", whole]) if lines else whole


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


def _image_limit(limits: Mapping[str, Any]) -> int:
    limit = limits.get("image", _MAX_IMAGES)
    others = any(count for kind, count in limits.items() if kind != "image")
    if others or type(limit) is not int or limit < 0:
        raise EngineError(
            f'--limit-mm-per-prompt is {limits!r:.80}, but must be like {{"image": 4}}. '
            "Images are the only media that engine reads."
        )
    return limit
