"""Casting rows to fp8, in plain torch."""

import torch
from jaxtyping import Float
from torch import Tensor

FP8 = torch.float8_e4m3fn
LARGEST = torch.finfo(FP8).max
LEAST_SCALE = 1e-12  # for a row of zeros


def quantize_rows(x: Float[Tensor, "rows in"]) -> tuple[Tensor, Float[Tensor, "rows 1"]]:
    """Values and scales whose product is about `x`. Each row's peak becomes fp8's largest value."""
    wide = x.float()
    scales = (wide.abs().amax(-1, keepdim=True) / LARGEST).clamp(min=LEAST_SCALE)
    return (wide / scales).to(FP8), scales
