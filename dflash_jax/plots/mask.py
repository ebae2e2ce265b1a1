"""Pictures of a `BlockLayout`, drawn from the ranges and tiles that the kernels read."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.colors import ListedColormap
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from dflash_jax.errors import UserError
from dflash_jax.kernels.layout import BlockLayout
from dflash_jax.kernels.ranges import PADDING, classify_tiles
from dflash_jax.plots.style import BLUE, GREY, ORANGE, PAPER, new_figure, plain

_MAX_PIXELS = 800
_MAX_LABELS = 100
_MAX_LINES = 60
_BEFORE = 32  # tokens of context in a zoom


def _show(axes: Any, picture: np.ndarray, size: tuple[int, int], meanings: dict[str, str]) -> None:
    colours = ListedColormap(list(meanings.values()))
    extent = -0.5, size[1] - 0.5, size[0] - 0.5, -0.5
    axes.imshow(
        picture,
        colours,
        vmin=0,
        vmax=len(meanings) - 1,
        aspect="auto",
        extent=extent,
        interpolation="nearest",
        interpolation_stage="data",
    )
    patches = [Patch(facecolor=c, edgecolor=GREY, label=name) for name, c in meanings.items()]
    axes.figure.legend(handles=patches, loc="outside lower center", ncols=3, frameon=False)


def _cells(count: int, most: int = _MAX_PIXELS) -> np.ndarray:
    """The edges of at most `most` cells over `count` entries."""
    return np.linspace(0, count, min(count, most) + 1).astype(int)


def plot_mask(layout: BlockLayout, tokens: Sequence[str] | None, blocks: slice | None) -> Figure:
    """Queries down, keys across. A large mask has a cell lit if any of its keys is seen."""
    ranges, size, positions = layout._ranges(), layout.block_size, np.asarray(layout._positions)
    if tokens is not None and len(tokens) != len(positions):
        raise UserError(f"tokens must name all {len(positions)} of the pack, not {len(tokens)}.")
    chosen = range(len(layout.anchors))[blocks or slice(None)]
    if not chosen or chosen.step != 1:
        raise UserError(f"blocks must be a stretch of the {len(layout.anchors)} blocks.")
    queries = np.arange(chosen.start * size, chosen.stop * size)
    start, stop = np.asarray(ranges.start)[:, queries], np.asarray(ranges.stop)[:, queries]
    context = np.arange(ranges.context)
    if blocks:  # the last of what these blocks see, and the tokens that they draft
        context = context[max(start[0].min(), stop[0].min() - _BEFORE) : stop[0].max() + size]
    keys = np.concatenate([context, ranges.context + queries])

    rows, edges = _cells(len(queries), _MAX_PIXELS // 2)[:-1], _cells(len(keys))
    first, last = keys[edges[:-1]], keys[edges[1:] - 1]
    start, stop = start[:, rows, None], stop[:, rows, None]
    sees = (start <= last) & (first < stop) & (start < stop)
    labelled = max(len(keys), len(queries)) <= _MAX_LABELS
    figure, axes = new_figure(
        max(8, 0.14 * len(keys)) if labelled else 10,
        max(5, 0.13 * len(queries) + 2) if labelled else 5.5,
    )
    meanings = {"hidden": PAPER, "context of its document": BLUE, "its own block": ORANGE}
    _show(axes, np.maximum(sees[0], 2 * sees[1]), (len(queries), len(keys)), meanings)
    _mark_documents(axes, positions, context)
    axes.set(xlabel="key: context, then blocks", ylabel="query: anchor + slot")
    axes.set_title(repr(layout), fontsize=10)

    anchors = np.asarray(layout.anchors)

    def name(key: int) -> str:
        if key < ranges.context:
            return f"{plain(tokens[key])} {key}" if tokens is not None and labelled else str(key)
        block, slot = divmod(key - ranges.context, size)
        return f"{anchors[block]}+{slot}"

    for axis, shown in ((axes.xaxis, keys), (axes.yaxis, ranges.context + queries)):
        ticks = _cells(len(shown), _MAX_LABELS if labelled else 10)[:-1]
        axis.set_ticks(ticks, [name(key) for key in shown[ticks]], fontsize=7 if labelled else 9)
    if labelled:
        axes.tick_params("x", labelrotation=90)
        axes.hlines(np.arange(size, len(queries), size) - 0.5, -0.5, len(keys) - 0.5, "white", lw=1)
    return figure


def _mark_documents(axes: Any, positions: np.ndarray, context: np.ndarray) -> None:
    numbers = np.cumsum(positions == 0)[context]
    edges = np.array([*np.flatnonzero(np.diff(numbers, prepend=-1)), len(context)])
    for edge in edges[1:] if len(edges) <= _MAX_LINES else edges[-1:]:
        axes.axvline(edge - 0.5, color=GREY, linewidth=0.6)
    wide = np.flatnonzero(np.diff(edges) > axes.get_xlim()[1] / 25)
    middles = (edges[wide] + edges[wide + 1] - 1) / 2
    top = axes.secondary_xaxis("top")
    top.set_ticks(middles, [f"doc {n}" for n in numbers[edges[wide]]], fontsize=7)
    top.tick_params(length=0)


def tile_kinds(layout: BlockLayout, query_tile: int, key_tile: int) -> np.ndarray:
    """0 for a tile that is skipped, 1 for one read under the mask, 2 for one read whole."""
    if any(type(tile) is not int or tile < 1 or PADDING % tile for tile in (query_tile, key_tile)):
        raise UserError(f"A tile's sides must divide {PADDING}, unlike {query_tile} x {key_tile}.")
    ranges = layout._ranges().padded()
    keys = ranges.context + ranges.start.shape[1]
    touched, whole = classify_tiles(ranges, keys, query_tile, key_tile)
    return np.asarray(touched, np.int8) + np.asarray(whole)


def plot_tiles(layout: BlockLayout, query_tile: int, key_tile: int) -> Figure:
    kinds = tile_kinds(layout, query_tile, key_tile)
    counts = np.bincount(kinds.ravel(), minlength=3)
    names = "skipped", "read under the mask", "read whole"
    labels = [f"{name}: {count:,}" for name, count in zip(names, counts, strict=True)]
    picture = kinds
    for axis in (0, 1):  # a pixel shows the most work among its tiles, so thin bands stay visible
        picture = np.maximum.reduceat(picture, _cells(kinds.shape[axis], 400 << axis)[:-1], axis)
    figure, axes = new_figure(10, 5.5)
    _show(axes, picture, kinds.shape, dict(zip(labels, (PAPER, ORANGE, BLUE), strict=True)))
    axes.set(xlabel=f"tile of {key_tile} keys", ylabel=f"tile of {query_tile} queries")
    axes.locator_params(integer=True, min_n_ticks=1)
    axes.set_title(
        f"{counts[0] / kinds.size:.1%} of dense attention's work is saved\n{layout!r}", fontsize=10
    )
    return figure
