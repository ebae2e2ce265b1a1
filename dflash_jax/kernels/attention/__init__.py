"""Block-sparse attention: the one front door to its back ends.

A back end is a module with a `forward` and a `backward`, over arrays padded to whole tiles:

    forward(q, k, v, ranges, scale) -> out, lse
    backward(q, k, v, ranges, scale, lse, delta, d_out) -> dq, dk, dv

`lse` is the base-2 logarithm of each query's softmax denominator and `delta` is Σ out·d_out over
the head, both float32 [N, Q].
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from dflash_jax.kernels.ranges import PADDING, KeyRanges

Keys = tuple[Float[Array, "T M D"], Float[Array, "A*B M D"]]  # the context's, then the blocks'


@dataclasses.dataclass(frozen=True)
class Attention:
    """Differentiable attention of any shape, from a back end's two functions."""

    forward: Callable[..., tuple[Array, Array]]
    backward: Callable[..., tuple[Array, Array, Array]]
    pads_heads: bool  # the GPU kernels' heads are a power of two, and at least 64

    def __call__(
        self, q: Float[Array, "Q N D"], k: Keys, v: Keys, ranges: KeyRanges
    ) -> Float[Array, "Q N D"]:
        """softmax(q·k / √D)·v over the keys in `ranges`. A query that sees none gets zeros."""
        queries, _, dim = q.shape
        wide = max(64, 1 << (dim - 1).bit_length()) if self.pads_heads else dim

        def join(*parts: Array) -> Array:
            return jnp.concatenate(
                [jnp.pad(x, ((0, -len(x) % PADDING), (0, 0), (0, wide - dim))) for x in parts]
            )

        out = _attend(join(q), join(*k), join(*v), ranges.padded(), dim**-0.5, self)
        return out[:queries, :, :dim]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attend(
    q: Array, k: Array, v: Array, ranges: KeyRanges, scale: float, backend: Attention
) -> Array:
    return _forward(q, k, v, ranges, scale, backend)[0]


def _forward(
    q: Array, k: Array, v: Array, ranges: KeyRanges, scale: float, backend: Attention
) -> tuple[Array, Any]:
    out, lse = backend.forward(q, k, v, ranges, scale)
    return out, (q, k, v, ranges, out, lse)


def _backward(scale: float, backend: Attention, saved: Any, d_out: Array) -> tuple[Any, ...]:
    q, k, v, ranges, out, lse = saved
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1).T
    dq, dk, dv = backend.backward(q, k, v, ranges, scale, lse, delta, d_out)
    return dq, dk, dv, None


_attend.defvjp(_forward, _backward)
