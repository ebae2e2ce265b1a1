"""A picture of a `BlockLayout`, drawn from the ranges that the kernels read."""

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure

from dflash_jax.kernels.layout import BlockLayout

_MAX_PIXELS = 1024
_COLOURS = ListedColormap(["#f3f3f0", "#2f6db3", "#e08a1e"])


def plot_mask(layout: BlockLayout) -> Figure:
    """Queries down, keys across. A large mask is sampled at evenly spaced queries and keys."""
    ranges = layout._ranges()
    start, stop = np.asarray(ranges.start), np.asarray(ranges.stop)
    queries, keys = start.shape[1], ranges.context + start.shape[1]
    rows, columns = (
        np.linspace(0, n - 1, min(n, _MAX_PIXELS)).astype(int) for n in (queries, keys)
    )
    sees = (start[:, rows, None] <= columns) & (columns < stop[:, rows, None])

    figure = Figure(figsize=(8, 4.5), layout="constrained")
    axes = figure.subplots()
    extent = (-0.5, keys - 0.5, queries - 0.5, -0.5)
    picture = sees[0] + 2 * sees[1]
    axes.imshow(
        picture, _COLOURS, vmin=0, vmax=2, aspect="auto", extent=extent, interpolation="none"
    )
    for boundary in [*np.flatnonzero(np.asarray(layout._positions) == 0)[1:200], ranges.context]:
        axes.axvline(boundary - 0.5, color="#444444", linewidth=0.6)
    axes.set(xlabel="key: context (blue), then blocks (orange)", ylabel="query", title=repr(layout))
    return figure
