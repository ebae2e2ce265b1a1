"""Lengths that follow the data, where the usual ones would lose many of its answers."""

from collections.abc import Sequence

import numpy as np

from dflash_jax.config.keys import Settings
from dflash_jax.config.schema import Config
from dflash_jax.data.packs import lead_before
from dflash_jax.data.sample import Sampled
from dflash_jax.planning.job import ANSWER_TOKENS

LONGEST = 1 << 17
_LARGEST_PACK = 1 << 15
_TOLERATED = 0.1  # of the answers' tokens, lost at the usual length
_COVERED, _HEADROOM = 0.98, 1.1  # of the sample, and for rows beyond it
_MOST_ANCHORS = 1024  # so that a longer pack needs little more memory


def lengths_for(
    config: Config, sample: Sequence[Sampled], usual: int, longest: int, reach: int | None
) -> Settings:
    """The settings to add. `usual` is the length that the run would otherwise have."""
    total = sum(len(x.answers) * x.weight for x in sample)
    lost = sum((x.answers >= usual).sum() * x.weight for x in sample)
    is_given = config.data.max_length or config.data.pack_tokens
    if is_given or longest <= usual or lost <= _TOLERATED * total:
        return {}

    def covering(lengths: list[int]) -> int:
        most = _HEADROOM * np.quantile(lengths, _COVERED, method="higher")
        if config.data.answers == "target":
            most += max(config.generate.max_new_tokens - ANSWER_TOKENS, 0)
        return int(min(max(-(-most // 1024) * 1024, usual), longest))

    packed = [x.answers[-1] - lead_before(x.answers[0], reach) for x in sample]
    pack = min(covering(packed), _LARGEST_PACK)
    max_length = max(covering([x.answers[-1] for x in sample]), pack) if reach else pack
    settings = {"data.max_length": max_length, "data.pack_tokens": pack}
    answers = pack * sum(len(x.answers) for x in sample) / sum(packed)
    if not config.train.anchors and min(answers, pack / 8) > _MOST_ANCHORS:
        settings["train.anchors"] = _MOST_ANCHORS
    return settings
