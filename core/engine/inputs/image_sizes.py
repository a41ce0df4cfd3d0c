"""How many tokens high and wide an image is, for the encoders that keep its proportions.

Every rounding is one that the model was trained with.
"""

import math

from engine.models.decoder.vision import Preparation
from engine.models.towers.tower import Grid


def token_grid(height: int, width: int, how: Preparation, side: int, most: int) -> Grid:
    """`side` is a token's edge in pixels. The grid has from 1 to `most` tokens."""
    if how.area:
        least, largest = how.area
        largest = largest if most == how.most_tokens else most * side**2
        grid = _within_area(height, width, side, least, largest)
    elif how.longest_edge:
        grid = _within_edge(height, width, side, how.longest_edge)
    else:
        return _filling(height, width, side, most)
    return grid if 0 < math.prod(grid) <= most else _filling(height, width, side, most)


def _within_area(height: int, width: int, side: int, least: int, most: int) -> Grid:
    """Qwen's: the nearest grid, unless its pixels are too many or too few."""
    rows, columns = round(height / side), round(width / side)
    if (area := rows * columns * side**2) > most:
        ratio = math.sqrt(height * width / most)
        return max(int(height / ratio / side), 1), max(int(width / ratio / side), 1)
    if area < least:
        ratio = math.sqrt(least / (height * width))
        return math.ceil(height * ratio / side), math.ceil(width * ratio / side)
    return rows, columns


def _within_edge(height: int, width: int, side: int, edge: int) -> Grid:
    """Pixtral's: the least grid that covers it, once it has been shrunk to that edge."""
    ratio = max(height / edge, width / edge, 1)
    rows, columns = (max(math.ceil(int(length / ratio) / side), 1) for length in (height, width))
    return rows, columns


def _filling(height: int, width: int, side: int, most: int) -> Grid:
    """Gemma 4's: as many tokens as there may be, however small the image is."""
    ratio = math.sqrt(most * side**2 / (height * width))
    rows, columns = int(ratio * height / side), int(ratio * width / side)
    if rows and columns:
        return rows, columns
    long = min(max(height, width) // min(height, width), most)
    return (1, long) if width >= height else (long, 1)
