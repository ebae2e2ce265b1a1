import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_jax import BlockLayout
from dflash_jax.kernels.ranges import key_visits, query_visits
from tests.kernels.rules import mask_by_rules


def test_a_window_of_6_by_hand():
    mask = BlockLayout([20], block_size=4, document_lengths=[24], window=6).dense()
    assert [np.flatnonzero(row).tolist() for row in mask] == [
        [15, 16, 17, 18, 19, 24],
        [16, 17, 18, 19, 24, 25],
        [17, 18, 19, 24, 25, 26],
        [18, 19, 24, 25, 26, 27],
    ]


def test_full_attention_by_hand():
    mask = BlockLayout(anchors=[3, 9], block_size=4, document_lengths=[6, 10]).dense()
    assert mask.shape == (8, 24)
    assert {tuple(np.flatnonzero(row)) for row in mask[:4]} == {(0, 1, 2, 16, 17, 18, 19)}
    assert {tuple(np.flatnonzero(row)) for row in mask[4:]} == {(6, 7, 8, 20, 21, 22, 23)}


@settings(max_examples=60, deadline=None, derandomize=True)
@given(
    cuts=st.sets(st.integers(1, 199), max_size=4),
    anchors=st.sets(st.integers(0, 199), min_size=12, max_size=12).map(sorted),
    block=st.sampled_from([4, 7]),
    window=st.sampled_from([None, 1, 3, 6, 70]),
    causal=st.sampled_from([None, True, False]),
)
def test_the_mask_follows_the_rules_and_its_tiles_cover_it(cuts, anchors, block, window, causal):
    lengths = np.diff([0, *sorted(cuts), 200])
    layout = BlockLayout(anchors, block, lengths, window, causal)
    np.testing.assert_array_equal(
        layout.dense(), mask_by_rules(anchors, block, lengths, window, causal)
    )

    ranges = layout._ranges().padded()
    tiles = np.asarray(ranges.sees(jnp.arange(384))).reshape(-1, 8, 24, 16).swapaxes(1, 2)
    for visits, grid in ((key_visits, tiles), (query_visits, tiles.swapaxes(0, 1))):
        plan = map(np.asarray, visits(ranges, 384, 8, 16))
        for row, order, unmasked, total in zip(grid, *plan, strict=True):
            assert sorted(order) == list(range(len(row)))
            assert row[order[:unmasked]].all() and not row[order[total:]].any()


def test_other_documents_tiles_are_skipped():
    ranges = BlockLayout(np.arange(0, 4096, 8), 16, [256] * 16)._ranges()
    assert key_visits(ranges, 4096 + 8192, 128, 128).total.max() == 3


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (([16], 4, [6, 10]), "anchor 16 is outside"),
        (([-1], 4, [6]), "anchors takes"),
        (([1.5], 4, [6]), "anchors takes"),
        (([1], 0, [6]), "block_size takes"),
        (([1], 4, []), "document_lengths takes"),
        (([1], 4, [6], 0), "window takes"),
    ],
)
def test_bad_layouts_are_refused(arguments, message):
    with pytest.raises(ValueError, match=message):
        BlockLayout(*arguments)


def test_the_picture_is_the_mask():
    layout = BlockLayout([3, 9], 4, [6, 10], window=3)
    np.testing.assert_array_equal(layout.plot().axes[0].images[0].get_array() > 0, layout.dense())
    assert layout._repr_png_().startswith(b"\x89PNG")
