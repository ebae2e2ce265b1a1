"""The whole product, in plain JAX."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from dflash_jax.kernels.products import einsum

Quadratic = tuple[float, float, float]


def symmetric_product(
    x: Float[Array, "n M K"], y: Float[Array, "n M K"], quadratic: Quadratic | None = None
) -> Float[Array, "n M M"]:
    """x·yᵀ, which must be symmetric. With the `quadratic` (a, b, c) it is a·I + b·x + c·x·yᵀ."""
    product = einsum("nik,njk->nij", x, y)
    if quadratic is None:
        return product
    a, b, c = quadratic
    total = a * jnp.eye(x.shape[1]) + b * x.astype(jnp.float32) + c * product.astype(jnp.float32)
    return total.astype(x.dtype)
