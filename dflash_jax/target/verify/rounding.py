"""How far two right paths through a target may differ."""

import numpy as np
import torch
from torch import Tensor

from dflash_jax.target.load import Target

TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 5e-2}
# In fp8 the compiled and the eager path of a random hybrid differ by 0.086·√depth, though they are
# equally far from bf16, to three digits.
_FP8_FACTOR = 5


def probe_tokens(target: Target, dice: np.random.Generator, *shape: int) -> np.ndarray:
    """Random ones, but none that a wrapper would take for the place of an image or a sound."""
    tokens = dice.integers(min(len(target.info.tokenizer), len(target.embedding)), size=shape)
    places = [
        getattr(target.info.wrapper, f"{x}_token_id", None) for x in ("image", "video", "audio")
    ]
    return np.where(np.isin(tokens, [x for x in places if x is not None]), 0, tokens)


def relative_errors(ours: Tensor, own: Tensor) -> Tensor:
    return (ours.float() - own.float()).norm(dim=-1) / own.float().norm(dim=-1).clamp(min=1e-12)


def rounding(target: Target, taps: Tensor) -> Tensor:
    """The relative error that two right paths to compute these layers' states stay within."""
    # It adds up over the layers: by 0.012·√depth in a random 64-layer model in bf16.
    growth = 0.0 if target.dtype == torch.float32 else 0.4
    tolerance = TOLERANCES[target.dtype] * (_FP8_FACTOR if target.in_fp8 else 1)
    return tolerance * (growth * (taps + 1).sqrt()).clamp(min=1)
