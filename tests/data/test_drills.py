"""The packs in which a drafter practises copying."""

import itertools

import numpy as np
import pytest

from dflash_jax.data.drills import lessons
from dflash_jax.data.packs import make_pack

OPENING, STOP, PROMPT = 1, 2, 3


class Chats:
    """Answers count upwards from a random token, and end with a stop token."""

    per_epoch = 20

    def __init__(self, size):
        self.size = size

    def __getitem__(self, index):
        first = np.random.default_rng(index).integers(10, 5000)
        tokens = np.array([OPENING, PROMPT, *range(first, first + self.size - 3), STOP])
        return make_pack([(tokens, np.arange(self.size) > 1)], self.size)


def documents(pack):
    return [(tokens, pack.supervised[at]) for tokens, at in pack.whole_documents()]


@pytest.mark.parametrize("size, most", [(4096, 1024), (4096, 256), (64, 64), (512, 9)])
def test_answers_are_excerpts_of_their_passage_and_fill_the_pack(size, most):
    chats = Chats(size)
    said = {token for n in range(20) for token in chats[n].tokens[2:-1]}
    for lesson in lessons(chats, {STOP}, most, seed=3):
        for index in range(3):
            pack = lesson[index]
            assert pack.used >= size - 3 * lesson.lengths[0] > 0
            for tokens, supervised in documents(pack):
                passage, answer = tokens[1:][~supervised[1:]], tokens[supervised]
                assert tokens[0] == OPENING and len(tokens) <= most
                assert len(answer) >= len(passage) and set(answer) <= set(passage) <= said
                pairs = set(itertools.pairwise(passage))
                copied = [pair in pairs for pair in itertools.pairwise(answer)]
                assert np.mean(copied) > 0.85 or len(passage) < 10


def test_the_first_lesson_is_the_easier_and_neither_can_be_guessed():
    def passages(lesson):
        return [tokens[1:][~own[1:]] for n in range(8) for tokens, own in documents(lesson[n])]

    first, second = map(passages, lessons(Chats(4096), {STOP}, 1024, seed=0))
    assert len(set(np.concatenate(first))) <= 500 < 2000 < len(set(np.concatenate(second)))
    assert max(map(len, first)) <= 40 and max(map(len, second)) > 200
    for passage in map(np.concatenate, (first, second)):
        assert np.mean(np.diff(passage) == 1) < 0.65  # as the chats themselves go on


@pytest.mark.parametrize("start", [[OPENING, -7], [-7, OPENING]])
def test_drills_open_as_a_chat_does_even_if_its_lead_ends_inside_an_image(start):
    class Pictured(Chats):
        def __getitem__(self, index):
            tokens = np.array([*start, *[-7] * 1200, PROMPT, *range(10, 60), STOP])
            return make_pack([(tokens, tokens >= 10)], self.size, reach=64)

    assert Pictured(512)[0].tokens[0] < 0
    for lesson in lessons(Pictured(512), {STOP}, 512, seed=0):
        assert {tokens[0] for tokens, _ in documents(lesson[0])} == {OPENING}


def test_a_pack_depends_on_the_seed_and_its_index_alone():
    a, b, c = (lessons(Chats(512), {STOP}, 512, seed)[1] for seed in (0, 0, 1))
    assert (a[5].tokens == b[5].tokens).all()
    assert (a[5].tokens != a[6].tokens).any() and (a[5].tokens != c[5].tokens).any()
