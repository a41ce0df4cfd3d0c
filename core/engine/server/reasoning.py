"""How a model marks its reasoning, and where a prompt leaves it."""

from dataclasses import dataclass
from typing import Literal

# Where a reply starts: it may open with reasoning, is inside it, is past it, or is inside its text.
Thinking = Literal["possible", "open", "over", "answering"]


@dataclass(frozen=True)
class Reasoning:
    open: str
    close: str


THINK = Reasoning("<think>", "</think>")
