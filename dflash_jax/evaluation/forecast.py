"""What a longer run would likely reach, and whether this one lacked data or steps.

τ - 1 grows as a power of the time, whose exponent falls with the tokens. It runs through our trials
at 1.7B and a published curve at 27B. None of them came near the block's length, so a range's low
end flattens on the way there, and its high end does not.
"""

import math
from typing import NamedTuple

import numpy as np

from dflash_jax.evaluation.acceptance import CHANCES, lengths_by_chance

_EXPONENT, _AT_TOKENS, _FALL = 0.33, 2e6, 0.27
_STEEPEST = 0.5
_LOW, _HIGH = 0.4, 1.4  # factors on the exponent
_MOST_GAP = 1.6  # of the drafted tokens that match, on chats that it has seen over new ones
_SAME_DATA = 1.1  # less room than this may be only the rows that were skipped
_LONG_BLOCK, _NEARLY_FULL = 16, 0.75
FACTORS = 2, 10


class Finished(NamedTuple):
    accept_length: float  # held out, for greedy requests
    train_match: float  # in the last steps
    drafted: int
    tokens: int  # of its data
    epochs: float
    useful_share: float  # of its time: writing and training
    room: float  # the most by which a longer run could multiply its data


class Forecast(NamedTuple):
    lacks_data: bool
    ranges: dict[int, tuple[float, float]]  # of τ, by the factor on the time
    sentences: list[str]


def forecast(run: Finished) -> Forecast:
    gap = (run.train_match - 1) / max(run.accept_length - 1, 1e-3)
    lacks_data = run.epochs > 1.5 and gap > _MOST_GAP
    # Further epochs give less than new data, and nothing once it knows the data.
    low, high = (0.0, _LOW / 2) if lacks_data else (_LOW / 2, 1.0)
    ranges = {
        n: (_flattened(run, _gain(run, n, _LOW, low)), _capped(run, _gain(run, n, _HIGH, high)))
        for n in FACTORS
    }
    matches = (
        f"after {run.epochs:.1f} epochs the drafter matches {run.train_match:.2f} tokens a block "
        "on its training chats"
    )
    lacking = f"Data was short: {matches}" if lacks_data else f"Steps were short: {matches}"
    (a, b), (c, d) = ranges.values()
    same = " on the same data" * (run.room < _SAME_DATA)
    sentences = [
        f"{lacking}, and held-out τ is {run.accept_length:.2f}.",
        f"A new run{same} would likely reach a greedy τ of {a:.2f} to {b:.2f} in twice the time, "
        f"and {c:.2f} to {d:.2f} in ten times.",
    ]
    if _NEARLY_FULL * (most := run.drafted + 1) < run.accept_length and 2 * most <= _LONG_BLOCK:
        sentences.append(
            f"The block holds τ below {most}. For greedy requests, try a new run with "
            f"drafter.block_size={_LONG_BLOCK}."
        )
    return Forecast(lacks_data, ranges, sentences)


def _gain(run: Finished, factor: int, on_new: float, on_old: float) -> float:
    """The exponent has one factor while the data grows with the time, and another afterwards."""
    growth = 1 + (factor - 1) / max(run.useful_share, 0.2)  # the start takes no longer
    exponent = min(_EXPONENT * (max(run.tokens, 1) / _AT_TOKENS) ** -_FALL, _STEEPEST)
    whole, new = ((1 - x**-_FALL) / _FALL for x in (growth, min(growth, run.room)))
    return math.exp(exponent * (on_new * new + on_old * (whole - new)))


def _capped(run: Finished, gain: float) -> float:
    return min(1 + (run.accept_length - 1) * gain, run.drafted + 1.0)


def _flattened(run: Finished, gain: float) -> float:
    """All slots get one chance, whose odds grow. In an endless block, those are τ - 1."""
    lengths = lengths_by_chance(run.drafted)[-1]
    chance = np.interp(run.accept_length, lengths, CHANCES)
    return float(np.interp(gain * chance / (gain * chance + 1 - chance), CHANCES, lengths))
