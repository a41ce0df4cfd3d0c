"""Sizes in messages. It is not exported, and is here so that every layer of core can use it."""


def size(count: float) -> str:
    """A number of bytes, for people."""
    for unit, scale in (("GiB", 2**30), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= scale:
            return f"{count / scale:,.1f} {unit}"
    return f"{count:.0f} bytes"
