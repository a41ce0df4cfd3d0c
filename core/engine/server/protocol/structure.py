"""What a JSON text would cost to parse, found without parsing it.

The parser holds the GIL from start to end, so a thread does not keep it from stalling the server.
Its time goes with the arrays, objects and keys far more than with the bytes.
"""

import numpy as np


def count_structure(data: bytes) -> int:
    """How many arrays, objects and keys the text has."""
    text = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    outside_strings = text[~np.logical_xor.accumulate(text == ord('"'))]
    return sum(int(np.count_nonzero(outside_strings == mark)) for mark in b"[{:")
