"""Lengths that follow the data, where the usual ones would lose many of its answers."""

import contextlib
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from dflash_jax.config.keys import Settings
from dflash_jax.config.schema import Config
from dflash_jax.data.chats import Chat, Forms
from dflash_jax.data.messages import answer_places, with_last_turn
from dflash_jax.data.packs import lead_before
from dflash_jax.data.rows import BadRow
from dflash_jax.data.sources import Dataset
from dflash_jax.data.survey import draw
from dflash_jax.planning.job import ANSWER_TOKENS
from dflash_jax.target.info import TargetInfo

_ROWS = 100  # of each source
_TOLERATED = 0.1  # of the answers' tokens, lost at the usual length
_COVERED, _HEADROOM = 0.98, 1.1  # of the sample, and for rows beyond it
_LONGEST, _LARGEST_PACK = 1 << 17, 1 << 15

_MOST_ANCHORS = 1024  # so that a longer pack needs little more memory


class _Document(NamedTuple):
    length: int
    first_answer: int
    answer_tokens: int
    lost: float  # of those, at the usual length


def lengths_for(
    config: Config, info: TargetInfo, data: Dataset, writes: bool, usual: int, reach: int | None
) -> Settings:
    """The settings to add. `usual` is the length that the run would otherwise have."""
    longest = min(info.longest_document, _LONGEST)
    if config.data.max_length or config.data.pack_tokens or longest <= usual:
        return {}
    found = list(_documents(config, info, data, writes, usual, longest))
    if sum(x.lost for x in found) <= _TOLERATED * sum(x.answer_tokens for x in found):
        return {}

    def covering(lengths: list[int]) -> int:
        most = _HEADROOM * np.quantile(lengths, _COVERED, method="higher")
        most += writes * max(config.generate.max_new_tokens - ANSWER_TOKENS, 0)
        return int(min(max(-(-most // 1024) * 1024, usual), longest))

    packed = [x.length - lead_before(x.first_answer, reach) for x in found]
    pack = min(covering(packed), _LARGEST_PACK)
    max_length = max(covering([x.length for x in found]), pack) if reach else pack
    settings = {"data.max_length": max_length, "data.pack_tokens": pack}
    answers = pack * sum(x.answer_tokens for x in found) / sum(packed)
    if not config.train.anchors and min(answers, pack / 8) > _MOST_ANCHORS:
        settings["train.anchors"] = _MOST_ANCHORS
    return settings


def _documents(
    config: Config, info: TargetInfo, data: Dataset, writes: bool, usual: int, longest: int
) -> Iterator[_Document]:
    encoder, forms = info.encoder(config.data, longest, quietly=True), Forms(data.columns)
    answer = min(ANSWER_TOKENS, config.generate.max_new_tokens)
    for _, row in draw(data, _ROWS)[0].rows():
        with contextlib.suppress(BadRow):
            example = forms.read(row)
            if not writes:
                for _, mask in encoder.documents(example)[0]:
                    yield _Document(len(mask), int(mask.argmax()), mask.sum(), mask[usual:].sum())
            elif isinstance(example, Chat):
                places = answer_places(with_last_turn(example.messages))
                starts = [len(encoder.prompt(example.before(n))) for n in places[:1] + places[-1:]]
                lost = answer * sum(start + answer / 2 > usual for start in starts) / 2
                yield _Document(
                    max(starts, default=0) + answer, min(starts, default=0), answer, lost
                )
