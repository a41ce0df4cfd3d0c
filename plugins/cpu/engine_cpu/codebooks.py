"""The codebooks of GGUF's smallest types, as `native/kernels/formats/codebooks.h` reads them."""

from functools import cache

import numpy as np
from numpy import ndarray

_KINDS = ("IQ1_S", "IQ1_M", "IQ2_XXS", "IQ2_XS", "IQ2_S", "IQ3_XXS", "IQ3_S")


@cache  # The kernels hold its address.
def codebook_of(kind: str) -> ndarray | None:
    if kind not in _KINDS:
        return None
    from gguf import quants

    defined = getattr(quants, kind)
    defined.init_grid()
    ranks = np.searchsorted(defined.grid_map, defined.grid[0, 0]).astype(np.uint8)
    entries: ndarray = ranks if ranks.shape[1] == 4 else ranks[:, :4] | ranks[:, 4:] << 4
    return entries.view(np.uint32)
