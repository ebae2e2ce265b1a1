"""Some of a dataset's documents, for the settings that must precede tokenizing."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dflash_jax.data.chats import Chat, Example
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.messages import answer_places, with_last_turn
from dflash_jax.data.rows import BadRow
from dflash_jax.data.sources import Dataset
from dflash_jax.data.survey import draw

_ROWS = 100  # of each source


class Sampled(NamedTuple):
    answers: Int[np.ndarray, " n"]  # the positions of its supervised tokens
    weight: float  # the documents that it stands for
    image_tokens: int = 0
    image_values: int = 0  # of their pixels


def sample_documents(data: Dataset, encoder: Encoder, answer: int | None) -> list[Sampled]:
    """With `answer`, the answers are yet to be written, and are taken to have so many tokens."""
    (sample, scales), forms, found = draw(data, _ROWS), data.forms(), []
    for source, row in sample.rows():
        with contextlib.suppress(BadRow):
            for tokens, answers in _documents(forms.read(row), encoder, answer):
                values = encoder.vision.values(tokens) if encoder.vision else 0
                found.append(Sampled(answers, scales[source], int((tokens < 0).sum()), values))
    return found


def _documents(
    example: Example, encoder: Encoder, answer: int | None
) -> Iterator[tuple[Int[np.ndarray, " T"], Int[np.ndarray, " n"]]]:
    """Each one's tokens, as far as they are known, and the positions of its answers."""
    if answer is None:
        yield from ((ids, np.flatnonzero(mask)) for ids, mask in encoder.documents(example)[0])
    elif isinstance(example, Chat) and (places := answer_places(with_last_turn(example.messages))):
        first, last = (encoder.prompt(example.before(places[n])) for n in (0, -1))
        starts = np.linspace(len(first), len(last), len(places)).astype(int)
        yield np.array(last), np.sort((starts[:, None] + np.arange(answer)).ravel())
