"""The products of the target's layers in fp8, with a scale for each row of both operands.

A token's scale depends on that token alone, so documents of a pack still cannot affect each other.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor, nn

from dflash_jax.errors import UserError
from dflash_jax.target.fp8 import reference

_ALIGNMENT = 16  # of both sides of a matrix, as the cards need
_NARROWEST = 16  # inputs for each output. A narrower matrix is a gate: cheap, and sensitive.


def require_cards(gpus: Sequence[int]) -> None:
    older = [gpu for gpu in gpus if torch.cuda.get_device_capability(gpu) < (8, 9)]
    if older or not gpus:
        raise lacking_fp8(torch.cuda.get_device_name(older[0]) if older else "the CPU")


def lacking_fp8(device: str) -> UserError:
    return UserError(
        f"target.precision=fp8 needs a GPU of sm89 or later (Ada, Hopper, Blackwell), not "
        f"{device}. Unset it."
    )


class Fp8Linear(nn.Module):
    scales: Float[Tensor, "1 out"]

    def __init__(self, weight: Float[Tensor, "out in"], bias: nn.Parameter | None) -> None:
        super().__init__()
        values, scales = reference.quantize_rows(weight)
        self.weight, self.bias = nn.Parameter(values, requires_grad=False), bias
        self.register_buffer("scales", scales.view(1, -1), persistent=False)

    def forward(self, x: Float[Tensor, "... in"]) -> Float[Tensor, "... out"]:
        values, scales = _quantize_rows(x.reshape(-1, x.shape[-1]))
        out = torch._scaled_mm(
            values, self.weight.T, scales, self.scales, out_dtype=x.dtype, use_fast_accum=x.is_cuda
        )
        return (out if self.bias is None else out + self.bias).view(*x.shape[:-1], -1)


def _quantize_rows(x: Float[Tensor, "rows in"]) -> tuple[Tensor, Float[Tensor, "rows 1"]]:
    """The compiler fuses the plain way with what precedes it. Eager code needs a kernel."""
    if torch.compiler.is_compiling() or not x.is_cuda:
        return reference.quantize_rows(x)
    from dflash_jax.target.fp8 import triton

    return triton.quantize_rows(x)


@torch.no_grad()
def convert(model: Any, layers: nn.Module, dtype: torch.dtype) -> Iterator[tuple[str, Tensor]]:
    """Replaces the layers' matrices, and yields the name and the plain value of each.

    Any other matrix that a checkpoint stores in fp8 is expanded.
    """
    within = {id(module) for module in layers.modules()}
    for name in [name for name, module in model.named_modules() if isinstance(module, nn.Linear)]:
        linear = model.get_submodule(name)
        weight, (outputs, inputs) = _expanded(linear, dtype), linear.weight.shape
        suits = not (outputs % _ALIGNMENT or inputs % _ALIGNMENT) and inputs <= _NARROWEST * outputs
        if suits and id(linear) in within:
            model.set_submodule(name, Fp8Linear(weight, linear.bias))
            yield f"{name}.weight", weight
        elif weight is not linear.weight:
            plain = nn.Linear(inputs, outputs, device="meta")
            plain.weight, plain.bias = nn.Parameter(weight, requires_grad=False), linear.bias
            model.set_submodule(name, plain)


def _expanded(linear: Any, dtype: torch.dtype) -> Float[Tensor, "out in"]:
    """An FP8 checkpoint has a scale for each block of a matrix, or one for all of it."""
    weight = linear.weight
    if weight.element_size() > 1:
        return weight
    scales = linear.weight_scale_inv.float()
    for axis, size in enumerate(linear.block_size or ()):
        scales = scales.repeat_interleave(size, axis).narrow(axis, 0, weight.shape[axis])
    return (weight.float() * scales).to(dtype)
