"""What takes the place of a linear layer and of a layer's experts."""

from collections.abc import Mapping
from typing import Any

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from dflash_jax.target.fp8 import reference
from dflash_jax.target.fp8.reference import Routes


class Fp8Linear(nn.Module):
    scales: Float[Tensor, "1 out"]

    def __init__(self, weight: Float[Tensor, "out in"], bias: nn.Parameter | None) -> None:
        super().__init__()
        values, scales = reference.quantize_rows(weight)
        self.weight, self.bias = nn.Parameter(values, requires_grad=False), bias
        self.register_buffer("scales", scales.view(1, -1), persistent=False)

    def forward(self, x: Float[Tensor, "... in"]) -> Float[Tensor, "... out"]:
        values, scales = quantize_rows(x.reshape(-1, x.shape[-1]))
        return self.product(values, scales, x.dtype).view(*x.shape[:-1], -1)

    def product(
        self, x: Float[Tensor, "rows in"], scales: Float[Tensor, "rows 1"], dtype: torch.dtype
    ) -> Float[Tensor, "rows out"]:
        """Of rows that are in fp8 already."""
        out = torch._scaled_mm(
            x, self.weight.T, scales, self.scales, out_dtype=dtype, use_fast_accum=x.is_cuda
        )
        return out if self.bias is None else out + self.bias


def stack_names(stock: Any) -> tuple[str, str]:
    return "gate_up_proj" if stock.has_gate else "up_proj", "down_proj"


class Fp8Experts(nn.Module):
    """Experts in fp8, whose weights keep their names. `stock` is left with its activation alone."""

    def __init__(self, stock: Any, stacks: Mapping[str, Float[Tensor, "E a b"]]) -> None:
        super().__init__()
        self.stock, self.names = stock, stack_names(stock)
        for name, stack in stacks.items():
            matrices = stack.mT if stock.is_transposed else stack
            values, scales = zip(*map(reference.quantize_rows, matrices), strict=True)
            self.register_parameter(name, nn.Parameter(torch.stack(values), requires_grad=False))
            self.register_buffer(f"{name}_scales", torch.stack(scales), persistent=False)
            self.register_parameter(f"{name}_bias", getattr(stock, f"{name}_bias", None))
        for name, _ in list(stock.named_parameters(recurse=False)):
            delattr(stock, name)

    def forward(
        self,
        hidden_states: Float[Tensor, "T H"],
        top_k_index: Int[Tensor, "T K"],
        top_k_weights: Float[Tensor, "T K"],
    ) -> Float[Tensor, "T H"]:
        up, down = self.names
        routes = Routes.of(top_k_index.flatten(), len(getattr(self, down)))
        inner = self._product(up, hidden_states, routes)
        inner = self.stock._apply_gate(inner) if self.stock.has_gate else self.stock.act_fn(inner)
        out = self._product(down, inner, routes).unflatten(0, top_k_index.shape)
        return (out * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)

    def _product(self, name: str, x: Tensor, routes: Routes) -> Float[Tensor, "routes out"]:
        product = reference.routed_product
        if x.is_cuda:
            from dflash_jax.target.fp8 import triton

            product = triton.routed_product
        weights = getattr(self, name), getattr(self, f"{name}_scales")
        out, bias = product(*quantize_rows(x), *weights, routes), getattr(self, f"{name}_bias")
        return out if bias is None else out + bias[routes.experts]


def quantize_rows(x: Float[Tensor, "rows in"]) -> tuple[Tensor, Float[Tensor, "rows 1"]]:
    """The compiler fuses the plain path with what precedes it. Eager code needs a kernel."""
    if torch.compiler.is_compiling() or not x.is_cuda:
        return reference.quantize_rows(x)
    from dflash_jax.target.fp8 import triton

    return triton.quantize_rows(x)
