"""RoPE's frequencies, with the scalings that released drafters inherit from their targets."""

import dataclasses
import math

import numpy as np
from jaxtyping import Float


@dataclasses.dataclass(frozen=True)
class RopeScaling:
    """Fields are named as in transformers' `rope_parameters`. None takes its default."""

    rope_type: str  # linear, llama3 or yarn
    factor: float
    original_max_position_embeddings: int | None = None
    low_freq_factor: float | None = None
    high_freq_factor: float | None = None
    beta_fast: float | None = None
    beta_slow: float | None = None
    attention_factor: float | None = None
    truncate: bool | None = None


def frequencies(
    dim: int, theta: float, scaling: RopeScaling | None
) -> tuple[Float[np.ndarray, " half"], float]:
    """The angle per position of each pair of channels, and a factor on cosines and sines."""
    plain = theta ** -(np.arange(0, dim, 2) / dim)
    if scaling is None:
        return plain, 1.0
    # The share of each frequency that is slowed by the factor.
    slowed, gain = np.ones(dim // 2), 1.0
    context = scaling.original_max_position_embeddings or 1
    if scaling.rope_type == "llama3":
        low, high = scaling.low_freq_factor or 1.0, scaling.high_freq_factor or 4.0
        slowed = 1 - np.interp(context * plain / (2 * math.pi), [low, high], [0, 1])
    if scaling.rope_type == "yarn":
        turns = np.array([scaling.beta_fast or 32.0, scaling.beta_slow or 1.0])
        low, high = dim * np.log(context / (2 * math.pi * turns)) / (2 * math.log(theta))
        if scaling.truncate is not False:
            low, high = np.floor(low), np.ceil(high)
        low, high = max(low, 0), min(high, dim - 1)
        slowed = np.clip((np.arange(dim // 2) - low) / (high - low or 1e-3), 0, 1)
        gain = scaling.attention_factor or 1 + 0.1 * math.log(max(scaling.factor, 1))
    return plain * (1 - slowed + slowed / scaling.factor), gain
