import numpy as np
import pytest

from dflash_jax import BlockLayout
from dflash_jax.plots.mask import tile_kinds


@pytest.mark.parametrize("window", [None, 40])
def test_the_tiles_that_are_drawn_agree_with_the_dense_mask(window):
    anchors = np.sort(np.random.default_rng(0).choice(256, 32, replace=False))
    layout = BlockLayout(anchors, 8, [200, 56]).with_window(window)
    tiles = layout.dense().reshape(16, 16, -1, 16)
    kinds = tile_kinds(layout, 16, 16)
    assert (kinds > 0)[tiles.any((1, 3))].all() and ((kinds == 2) == tiles.all((1, 3))).all()
    assert f"{(kinds == 0).mean():.1%} of dense" in layout.plot_tiles(16, 16).axes[0].get_title()


def test_labels_are_the_tokens_as_text_and_a_zoom_shows_the_same_mask():
    layout = BlockLayout([2, 5, 6], 2, [4, 4])
    figure = layout.plot(["$\\frac$", "\n", "中", *"defgh"], blocks=slice(1, 3))
    np.testing.assert_array_equal(
        figure.axes[0].images[0].get_array() > 0, layout.dense()[2:, np.r_[4:8, 10:14]]
    )
    labels = [label.get_text() for label in figure.axes[0].get_xticklabels()]
    assert labels == ["e 4", "f 5", "g 6", "h 7", "5+0", "5+1", "6+0", "6+1"]
    assert layout.plot(["$\\frac$", "\n", "中", *"defgh"])._repr_png_().startswith(b"\x89PNG")
