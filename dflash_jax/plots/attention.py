"""Where one block of a trained drafter looks."""

from collections.abc import Sequence

import numpy as np
from jaxtyping import Float
from matplotlib.colors import PowerNorm
from matplotlib.figure import Figure

from dflash_jax.plots.style import GREY, new_figure, plain

_RECENT = 48  # context tokens that get a column each


def plot_weights(weights: Float[np.ndarray, "layers N B K"], tokens: Sequence[str]) -> Figure:
    """The mean over heads. `tokens` are the context's and then the anchor's."""
    mean, context = weights.mean(1), len(tokens) - 1
    layers, slots, _ = mean.shape
    labels = [*map(plain, tokens), *(f"mask {k}" for k in range(1, slots))]
    if (early := context - _RECENT) > 2:
        pooled = mean[..., 1:early].sum(-1, keepdims=True)
        mean = np.concatenate([mean[..., :1], pooled, mean[..., early:]], -1)
        labels = [labels[0], f"({early - 1:,} more)", *labels[early:]]
    figure, panels = new_figure(
        max(7, 0.15 * len(labels) + 2), 1.6 + layers * (0.5 + 0.12 * slots), layers
    )
    for layer, axes in enumerate(panels := np.atleast_1d(panels)):
        image = axes.imshow(mean[layer], "Blues", PowerNorm(0.5, 0, mean.max()), aspect="auto")
        axes.axvline(len(labels) - slots - 0.5, color=GREY, linewidth=0.8)
        axes.set(
            ylabel=f"layer {layer}\nslot", xticks=[], yticks=range(0, slots, max(1, slots // 4))
        )
    axes.set_xticks(range(len(labels)), labels, rotation=90, fontsize=8)
    panels[0].set_title(
        "Attention of one block, mean over heads: context, then the block", fontsize=10
    )
    figure.colorbar(image, ax=list(panels), pad=0.01)
    return figure
