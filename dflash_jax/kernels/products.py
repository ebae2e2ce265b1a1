"""Matrix products whose precision is that of their operands."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array, Float

_FILLS_A_CARD = 3 << 19  # values of a result
_MOST_PARTS, _LEAST_ROWS = 8, 512


def precision_of(x: Array) -> lax.Precision:
    """Left to its default, a GPU would round float32 operands to TF32."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT


def einsum(formula: str, a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    return jnp.einsum(formula, a, b, precision=precision_of(a), preferred_element_type=dtype)


def project(x: Float[Array, "rows in"], weight: Float[Array, "out in"]) -> Float[Array, "rows out"]:
    """x·weightᵀ. A small weight's gradient has few tiles, so its sum is split into parts."""
    wanted = min(_FILLS_A_CARD // weight.size, _MOST_PARTS, len(x) // _LEAST_ROWS)
    parts = math.gcd(len(x), 1 << max(wanted.bit_length() - 1, 0))
    return _project(x, weight) if parts == 1 else _project_in_parts(parts, x, weight)


def _project(x: Array, weight: Array) -> Array:
    return einsum("ri,oi->ro", x, weight)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _project_in_parts(parts: int, x: Array, weight: Array) -> Array:
    return _project(x, weight)


def _gradients_in_parts(parts: int, saved: tuple[Array, Array], dy: Array) -> tuple[Array, Array]:
    x, weight = saved
    dys, xs = (rows.reshape(parts, -1, rows.shape[1]) for rows in (dy, x))
    sums = einsum("pro,pri->poi", dys, xs, jnp.float32)
    return einsum("ro,oi->ri", dy, weight), functools.reduce(jnp.add, sums).astype(weight.dtype)


_project_in_parts.defvjp(lambda _, *saved: (_project(*saved), saved), _gradients_in_parts)
