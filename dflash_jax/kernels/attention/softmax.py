"""The online softmax that the attention back ends share. Exponentials are in base 2."""

import math

import jax.numpy as jnp
from jaxtyping import Array, Float

LOG2_E = math.log2(math.e)

# The running maximum starts finite, so that a wholly masked row gives exp2(-inf) = 0 and not NaN.
LOWEST = -1e30

# Stands in for the denominator of a query that sees no key.
TINY = 1e-30


def absorb(
    scores: Float[Array, "*rows keys"], peak: Float[Array, "*rows"], total: Float[Array, "*rows"]
) -> tuple[Array, Array, Array, Array]:
    """Take in a tile of scores: its weights, the factor on earlier sums, the new peak and total."""
    new_peak = jnp.maximum(peak, scores.max(-1))
    weights = jnp.exp2(scores - new_peak[..., None])
    decay = jnp.exp2(peak - new_peak)
    return weights, decay, new_peak, total * decay + weights.sum(-1)


def finish(
    weighted: Float[Array, "*rows D"], peak: Float[Array, "*rows"], total: Float[Array, "*rows"]
) -> tuple[Float[Array, "*rows D"], Float[Array, "*rows"]]:
    """The output and its `lse`."""
    total = jnp.maximum(total, TINY)
    return weighted / total[..., None], peak + jnp.log2(total)
