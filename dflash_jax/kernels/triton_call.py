"""Launching a Pallas Triton kernel."""

from collections.abc import Callable
from typing import Any

import jax
from jax.experimental import pallas as pl
from jax.experimental.pallas import triton as pl_triton

Ref = Any


def triton_call(
    kernel: Callable[..., None],
    name: str,
    outputs: Any,
    grid: tuple[int, ...],
    warps: int = 4,
    stages: int = 1,
    aliases: dict[int, int] | None = None,
) -> Callable[..., Any]:
    """The kernel gets whole arrays: its inputs, then results shaped like `outputs`."""
    return pl.pallas_call(
        kernel,
        out_shape=jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype), outputs),
        grid=grid,
        input_output_aliases=aliases or {},
        compiler_params=pl_triton.CompilerParams(num_warps=warps, num_stages=stages),
        name=name,
    )


def pieces_of(size: int, start: int = 0) -> list[Any]:
    """`size` columns as slices whose lengths are powers of two, as Triton's tiles must be."""
    if not size:
        return []
    piece = 1 << (size.bit_length() - 1)
    return [pl.ds(start, piece), *pieces_of(size - piece, start + piece)]
