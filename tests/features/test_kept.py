"""Features in memory, and the runs that reuse them."""

import collections

import numpy as np
import pytest
import torch

from dflash_jax.data.packs import make_pack
from dflash_jax.features.extractors import Packed
from dflash_jax.features.kept import HOST, KeptFeatures
from dflash_jax.features.sources import FeatureSource
from dflash_jax.features.supply import Supply
from tests.command_line import PAPER, metrics, train

devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda:0", marks=pytest.mark.gpu)])
SIX_EPOCHS = PAPER | {"train.steps": None, "train.epochs": 6, "data.eval_prompts": 0}


def pack_of(documents, number=0):
    pack = make_pack([(np.array(x), np.ones(len(x), bool)) for x in documents], 256)
    return pack._replace(documents=[number])


def features_of(tokens, device="cpu"):
    return torch.tensor(np.array(tokens), dtype=torch.float32, device=device)[:, None].repeat(1, 4)


def memory(tokens, device="cpu"):
    """On a GPU half of it is the host's."""
    size = tokens * 16
    return KeptFeatures(
        4, torch.float32, {HOST: size} if device == "cpu" else dict.fromkeys([0, HOST], size // 2)
    )


@devices
def test_whatever_comes_and_goes_a_pack_gets_its_own_features_or_none(device):
    dice, kept, held, hits = np.random.default_rng(0), memory(1024, device), {}, 0
    for number in range(300):
        documents = [dice.integers(1, 999, dice.integers(2, 80)).tolist() for _ in range(3)]
        held[number] = pack = pack_of(documents, number)
        if number % 2:
            kept.put(pack, features_of(pack.tokens, device))
        for tokens in documents * (1 - number % 2):
            kept.put_written(tokens, features_of(tokens, device))
        for pack in held.values():
            if (found := kept.get(pack)) is not None:
                hits += 1
                assert torch.equal(found, features_of(pack.tokens, device))
        while len(held) > dice.integers(2, 12):
            kept.drop(held.pop(dice.choice(list(held))))
    assert hits > 900 and kept.total_bytes == 1024 * 16


@pytest.mark.parametrize("tokens, fits", [(256, True), (224, False)])
def test_a_pack_may_need_several_chunks_or_more_than_the_last(monkeypatch, tokens, fits):
    monkeypatch.setattr("dflash_jax.features.kept._CHUNK_BYTES", 96 * 16)
    kept, pack = memory(tokens), pack_of([range(256)])
    kept.put(pack, features_of(pack.tokens))
    assert kept.holds(pack.documents) == fits


def test_chats_that_no_pack_asks_for_give_way_and_packs_do_not():
    kept, packs = memory(128), [pack_of([[n] * 64], n) for n in range(1, 4)]
    for token in range(10, 14):
        kept.put_written([token] * 32, features_of([token] * 32))
    for pack in packs:
        kept.put(pack, features_of(pack.tokens))
    assert [kept.holds(pack.documents) for pack in packs] == [True, True, False]


def test_eager_replicas_share_the_packs_that_are_lacking_and_take_an_unannounced_one():
    class Replica(FeatureSource):
        is_eager = True

        def __init__(self):
            self.computed = []

        def features(self, pack):
            self.computed += pack.documents
            return features_of(pack.tokens)

    class Stream(list):
        per_epoch, documents = 8, lambda self, index: [index]

    replicas, stream = [Replica(), Replica()], Stream(pack_of([[n] * 32], n) for n in range(8))
    supply = Supply(replicas, memory(8 * 32))
    supply.expect(stream, order := [0, 1, 0, 2, 3, 1, 4, 5, 2])
    for n in [7, *order]:
        assert supply.features(stream[n], comes_again=True)[0, 0] == n
    assert [replica.computed for replica in replicas] == [[0, 7, 2, 4], [1, 3, 5]]


@pytest.fixture
def computed(monkeypatch):
    def counting(self, pack, features=Packed.features):
        computed.update(pack.documents)
        buffer[:] = [buffer[0].copy_(features(self, pack)) if buffer else features(self, pack)]
        return buffer[0]  # reused, as a CUDA graph's is

    computed, buffer = collections.Counter(), []
    monkeypatch.setattr(Packed, "features", counting)
    return computed


@pytest.mark.parametrize(
    "order", [{}, {"data.reuse": 6, "data.reuse_window": 6}], ids=["all", "window"]
)
def test_six_epochs_compute_each_chat_once_and_give_the_run_that_keeps_nothing(
    tiny, tmp_path, computed, order
):
    settings = SIX_EPOCHS | order | {"train.packs_per_step": 1}
    train(tiny, tmp_path / "plain", settings | {"data.features_in_memory": False})
    assert set(computed.values()) == {6} and len(computed) == 60
    computed.clear()
    train(tiny, tmp_path / "kept", settings)
    assert set(computed.values()) == {1} and len(computed) == 60
    assert metrics(tmp_path / "kept") == metrics(tmp_path / "plain")


def test_data_that_overflows_the_memory_gets_a_window_and_resumes_with_less_as_the_same_run(
    tiny, tmp_path, computed, monkeypatch
):
    def with_room_for(packs):
        pack_bytes = 128 * 32 * 4
        monkeypatch.setattr(
            "dflash_jax.runtime.host.available_bytes", lambda: 3 * packs * pack_bytes
        )

    monkeypatch.setattr("dflash_jax.planning.feature_cache.LEAST_WINDOW", 4)
    monkeypatch.setattr("dflash_jax.planning.feature_cache._LEAST_GAP", 1)
    with_room_for(8)
    settings = SIX_EPOCHS | {"train.save_every": 10, "train.keep_checkpoints": 9}
    assert "in a window of 8 packs" in train(tiny, tmp_path, settings).stdout
    whole = metrics(tmp_path)
    assert computed.total() <= 60 + 128 // 20  # the last batch may have a pack of the next epoch
    for checkpoint in (tmp_path / "checkpoints").iterdir():
        if checkpoint.name != "20":
            (checkpoint / "record.json").write_text("")
    with_room_for(3)
    output = train(tiny, tmp_path, settings).stdout
    assert "resuming at step 20" in output and "memory holds only 3 packs" in output
    assert metrics(tmp_path) == whole


@pytest.mark.gpu
def test_a_gpu_keeps_them_by_default_and_compiles_no_target_for_so_few(tiny, tmp_path):
    train(tiny, tmp_path, {"train.steps": None, "train.epochs": 2, "train.packs_per_step": 8})
    log = (tmp_path / "train.log").read_text()
    assert "stay in memory" in log and "compiling would not pay" in log
