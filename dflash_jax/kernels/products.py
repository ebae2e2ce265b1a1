"""Matrix products whose precision is that of their operands."""

import jax.numpy as jnp
from jax import lax
from jax.typing import DTypeLike
from jaxtyping import Array


def precision_of(x: Array) -> lax.Precision:
    """Left to its default, a GPU would round float32 operands to TF32."""
    return lax.Precision.HIGHEST if x.dtype == jnp.float32 else lax.Precision.DEFAULT


def einsum(formula: str, a: Array, b: Array, dtype: DTypeLike | None = None) -> Array:
    return jnp.einsum(formula, a, b, precision=precision_of(a), preferred_element_type=dtype)
