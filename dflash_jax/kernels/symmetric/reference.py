"""The whole product, in plain JAX."""

import jax.numpy as jnp
from jaxtyping import Array, Float

from dflash_jax.kernels.products import einsum
from dflash_jax.kernels.symmetric import Quadratic, is_tall


def symmetric_product(
    x: Float[Array, "n rows columns"],
    y: Float[Array, "n rows columns"],
    quadratic: Quadratic | None = None,
) -> Float[Array, "n M M"]:
    """x·yᵀ, or xᵀ·y if they are tall. It must be symmetric.

    With the `quadratic` (a, b, c) of square matrices it is a·I + b·x + c·x·yᵀ.
    """
    product = einsum("nki,nkj->nij" if is_tall(x) else "nik,njk->nij", x, y)
    if quadratic is None:
        return product
    a, b, c = quadratic
    total = a * jnp.eye(x.shape[1]) + b * x.astype(jnp.float32) + c * product.astype(jnp.float32)
    return total.astype(x.dtype)
