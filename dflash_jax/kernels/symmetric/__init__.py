"""Products whose result is known to be symmetric, so that half of it need not be computed.

A back end is a module with the `symmetric_product` of `reference.py`. A kernel computes the tiles
on and below the diagonal, and writes each to its mirror image too.
"""

import numpy as np
from jaxtyping import Array, Float, Int

Quadratic = tuple[float, float, float]

DEPTH = 64  # of the summed axis, taken at a time
LEAST_SIZE = 1024  # a smaller result has too few tiles to fill a card


def is_tall(x: Float[Array, "n rows columns"]) -> bool:
    return x.shape[1] > x.shape[2]


def fills_tiles(x: Float[Array, "n rows columns"], columns: int) -> bool:
    """Whether a kernel with tiles of so many columns gains on the whole product."""
    size, depth = sorted(x.shape[1:])
    return x.dtype.itemsize == 2 and size >= LEAST_SIZE and not (size % columns or depth % DEPTH)


def lower_corners(size: int, rows: int, columns: int) -> Int[np.ndarray, "tiles 2"]:
    """The first row and column of each tile that does not lie wholly above the diagonal."""
    corners = [(top, left) for top in range(0, size, rows) for left in range(0, top + 1, columns)]
    return np.array(corners, np.int32)
