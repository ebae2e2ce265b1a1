"""Drills: packs whose answers copy from their prompts, which are too random to be guessed.

A drafter that only reads chats learns their phrases by heart, and never learns to look a passage
up. It does so in a few hundred steps if nothing else helps, and if the first passages are short and
have few different tokens.
"""

import dataclasses
import sys
from collections.abc import Callable, Collection

import numpy as np
from jaxtyping import Int

from dflash_jax.data.packs import Pack, PackStream, make_pack

_SAMPLED_PACKS, _COMMON_TOKENS = 100, 500
_LONGEST = 768  # tokens of a document
_SCRAP = 1, 5  # tokens that a passage takes from the data at a time
_EXCERPT = 16, 64  # and that an answer takes from its passage
_LAST_START = 24  # of an excerpt, in tokens before the passage's end

Tokens = Int[np.ndarray, " n"]


@dataclasses.dataclass(frozen=True)
class Lesson:
    """Endless packs, in the place of a `PackStream`.

    Attributes:
        passage: draws one of so many tokens.
        lengths: of the shortest passage and of the longest.
        opening: the token that documents begin with.
    """

    passage: Callable[[np.random.Generator, int], Tokens]
    lengths: tuple[int, int]
    opening: int
    size: int
    seed: int
    per_epoch: int = sys.maxsize

    def __getitem__(self, index: int) -> Pack:
        dice, documents = np.random.default_rng([self.seed, index]), []
        room = self.size
        while room > 3 * self.lengths[0]:
            length = min(round(np.exp(dice.uniform(*np.log(self.lengths)))), (room - 1) // 3)
            passage = self.passage(dice, length)
            starts = dice.integers(max(length - _LAST_START, 1), size=length)
            answer = _joined(passage, starts, dice.integers(*_EXCERPT, size=length))
            tokens = np.concatenate([[self.opening], passage, answer[: 3 * length]])
            tokens = tokens[: min(room, 3 * self.lengths[1])]
            documents.append((tokens, np.arange(len(tokens)) > length))
            room -= len(tokens)
        return make_pack(documents, self.size)._replace(documents=[-1 - index])  # no store's


def lessons(stream: PackStream, stops: Collection[int], most: int, seed: int) -> list[Lesson]:
    """They draw on the answers of `stream`. No document has more than `most` tokens."""
    packs = [stream[n] for n in range(min(stream.per_epoch, _SAMPLED_PACKS))]
    text = np.concatenate([pack.tokens[pack.supervised] for pack in packs])
    text = text[~np.isin(text, list(stops))]
    tokens, counts = np.unique(text, return_counts=True)
    common = tokens[np.argsort(-counts, kind="stable")[:_COMMON_TOKENS]]

    def common_tokens(dice: np.random.Generator, length: int) -> Tokens:
        return common[(len(common) * dice.random(length) ** 2).astype(int)]

    def scraps(dice: np.random.Generator, length: int) -> Tokens:
        starts = dice.integers(len(text), size=length)
        return _joined(text, starts, dice.integers(*_SCRAP, size=length))[:length]

    longest = max(min(most, stream.size, _LONGEST) // 3 - 1, 1)
    chat, _ = packs[0].whole_documents()[0]
    shared = int(chat[chat >= 0][0]), stream.size, seed  # the others are an image's rows
    return [
        Lesson(common_tokens, (min(10, longest), min(40, longest)), *shared),
        Lesson(scraps, (min(32, longest), longest), *shared),
    ]


def _joined(tokens: Tokens, starts: Tokens, lengths: Tokens) -> Tokens:
    return np.concatenate([tokens[a : a + n] for a, n in zip(starts, lengths, strict=True)])
