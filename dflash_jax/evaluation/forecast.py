"""What a longer run would likely reach, and whether this one lacked data or steps.

τ - 1 grows as a power of the time, whose exponent falls with the tokens. It runs through our trials
at 1.7B and a published curve at 27B.
"""

import math
from typing import NamedTuple

_EXPONENT, _AT_TOKENS, _FALL = 0.33, 2e6, 0.27
_STEEPEST = 0.5
_LOW, _HIGH = 0.4, 1.4  # factors on the exponent
_MOST_GAP = 1.6  # of the drafted tokens that match, on chats that it has seen over new ones
FACTORS = 2, 10


class Finished(NamedTuple):
    accept_length: float  # held out, for greedy requests
    train_match: float  # in the last steps
    drafted: int
    tokens: int  # of its data
    epochs: float
    useful_share: float  # of its time: writing and training
    has_more_data: bool  # a longer run would write or read more


class Forecast(NamedTuple):
    lacks_data: bool
    ranges: dict[int, tuple[float, float]]  # of τ, by the factor on the time
    sentences: list[str]


def forecast(run: Finished) -> Forecast:
    gap = (run.train_match - 1) / max(run.accept_length - 1, 1e-3)
    lacks_data = run.epochs > 1.5 and gap > _MOST_GAP
    low, high = _LOW, _HIGH
    if not run.has_more_data:  # further epochs give less, and nothing once it knows the data
        low, high = (0.0, _LOW / 2) if lacks_data else (_LOW / 2, 1.0)
    ranges = {n: (_reached(run, n, low), _reached(run, n, high)) for n in FACTORS}
    matches = (
        f"after {run.epochs:.1f} epochs the drafter matches {run.train_match:.2f} tokens a block "
        "on its training chats"
    )
    lacking = f"Data was short: {matches}" if lacks_data else f"Steps were short: {matches}"
    (a, b), (c, d) = ranges.values()
    same = "" if run.has_more_data else " on the same data"
    sentences = [
        f"{lacking}, and held-out τ is {run.accept_length:.2f}.",
        f"A new run{same} would likely reach a greedy τ of {a:.2f} to {b:.2f} in twice the time, "
        f"and {c:.2f} to {d:.2f} in ten times.",
    ]
    return Forecast(lacks_data, ranges, sentences)


def _reached(run: Finished, factor: int, steepness: float) -> float:
    growth = 1 + (factor - 1) / max(run.useful_share, 0.2)  # the start takes no longer
    exponent = min(_EXPONENT * (max(run.tokens, 1) / _AT_TOKENS) ** -_FALL, _STEEPEST)
    gain = math.exp(steepness * exponent * (1 - growth**-_FALL) / _FALL)
    return min(1 + (run.accept_length - 1) * gain, run.drafted + 1.0)
