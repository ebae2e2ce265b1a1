import numpy as np
from hypothesis import given, settings
from hypothesis import strategies as st

from dflash_jax.data.packs import PackStream, fill_packs
from tests.data.test_prepare import prepare
from tests.tiny_models import write_chats


@settings(max_examples=200, deadline=None, derandomize=True)
@given(st.lists(st.integers(1, 64), max_size=80))
def test_every_document_is_packed_once_and_fits(lengths):
    packs = fill_packs(lengths, 64)
    assert sorted(n for pack in packs for n in pack) == list(range(len(lengths)))
    assert all(0 < sum(lengths[n] for n in pack) <= 64 for pack in packs)


def test_packs_of_chat_like_lengths_are_98_percent_full():
    lengths = np.random.default_rng(0).lognormal(6.4, 0.9, 20_000).clip(20, 3072).astype(int)
    assert lengths.sum() / (4096 * len(fill_packs(lengths.tolist(), 4096))) >= 0.98


def test_each_epoch_is_all_the_data_in_an_order_that_the_seed_decides(tmp_path):
    store = prepare(write_chats(tmp_path / "chats.jsonl", 60))

    def epoch(number, seed):
        stream = PackStream(store, np.arange(60), 128, seed)
        return [stream[number * stream.per_epoch + n] for n in range(stream.per_epoch)]

    def order(*which):
        return [n for pack in epoch(*which) for n in pack.documents]

    assert sorted(order(0, 0)) == sorted(order(1, 0)) == list(range(60))
    assert order(1, 0) == order(1, 0) != order(0, 0) != order(0, 1)
    for pack in epoch(0, 0):
        spans = [store.span(n) for n in pack.documents]
        assert pack.tokens[: pack.used].tolist() == [t for s in spans for t in store.tokens[s]]
        assert pack.positions[: pack.used].tolist() == [
            n for s in spans for n in range(s.stop - s.start)
        ]
        assert not pack.supervised[pack.used :].any()
