"""The fused operations in plain torch. A CPU runs these."""

from typing import NamedTuple

import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn import functional

from dflash_jax.target.fp8.reference import quantize_rows


class Norm(NamedTuple):
    """An RMS norm, whose gain is `offset + weight`."""

    weight: Float[Tensor, " H"]
    epsilon: float
    offset: float


def normed(x: Float[Tensor, "*rows H"], norm: Norm) -> Float[Tensor, "*rows H"]:
    gain = norm.offset + norm.weight.float()
    return functional.rms_norm(x.float(), x.shape[-1:], gain, norm.epsilon).to(x.dtype)


def rotate(
    q: Float[Tensor, "T N D"],
    k: Float[Tensor, "T M D"],
    cos: Float[Tensor, "T D"],
    sin: Float[Tensor, "T D"],
    norms: tuple[Norm, Norm] | None,
) -> None:
    """Norms each head and applies RoPE to its two halves, in place."""
    for x, norm in zip((q, k), norms or (None, None), strict=True):
        wide = normed(x.float(), norm) if norm else x.float()
        first, second = wide.chunk(2, dim=-1)
        x.copy_(wide * cos[:, None] + torch.cat([-second, first], dim=-1) * sin[:, None])


def gated(gate: Float[Tensor, "T I"], up: Float[Tensor, "T I"]) -> Float[Tensor, "T I"]:
    return (functional.silu(gate.float()) * up).to(up.dtype)


def gated_in_fp8(
    gate: Float[Tensor, "T I"], up: Float[Tensor, "T I"]
) -> tuple[Float[Tensor, "T I"], Float[Tensor, "T 1"]]:
    return quantize_rows(gated(gate, up.float()))
