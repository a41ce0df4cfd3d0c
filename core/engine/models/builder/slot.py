"""A place for what a model gets only after it is built."""

from typing import Generic, TypeVar

T = TypeVar("T")


class Slot(Generic[T]):
    """Where something will be, once it is loaded."""

    value: T
