"""The loss terms between a drafter's distribution q and its teacher's p, in float32.

A term returns its value for each row and its gradient with respect to the drafter's logits. For a
value f(q) that gradient is q·(u - Σ q·u) with u = ∂f/∂q. Written out, it takes fewer passes over
the vocabulary than automatic differentiation does.
"""

import math
from collections.abc import Callable

import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

Rows = Float[Array, "rows V"]
Term = tuple[Float[Array, "rows 1"], Rows]

_LEAST_OVERLAP = 1e-5
_LK_SHARPNESS = 3.0


def _sum(x: Rows) -> Float[Array, "rows 1"]:
    return x.sum(-1, keepdims=True)


def ce(log_q: Rows, labels: Int[Array, " rows"]) -> Term:
    is_label = jnp.arange(log_q.shape[1]) == labels[:, None]
    return -_sum(jnp.where(is_label, log_q, 0.0)), jnp.exp(log_q) - is_label


def kl(log_q: Rows, log_p: Rows) -> Term:
    p = jnp.exp(log_p)
    return _sum(p * (log_p - log_q)), jnp.exp(log_q) - p


def reverse_kl(log_q: Rows, log_p: Rows) -> Term:
    q, gap = jnp.exp(log_q), log_q - log_p
    value = _sum(q * gap)
    return value, q * (gap - value)


def js(log_q: Rows, log_p: Rows) -> Term:
    log_mean = jnp.logaddexp(log_q, log_p) - math.log(2)
    own, gradient = reverse_kl(
        log_q, log_mean
    )  # the mean's dependence on q cancels in the gradient
    return (own + kl(log_mean, log_p)[0]) / 2, gradient / 2


def overlap(log_q: Rows, log_p: Rows) -> Term:
    """Σ min(p, q): the chance that rejection sampling accepts a token drawn from q."""
    q, below = jnp.exp(log_q), log_q < log_p
    value = _sum(jnp.where(below, q, jnp.exp(log_p)))
    return value, q * (below - _sum(jnp.where(below, q, 0.0)))


def tv(log_q: Rows, log_p: Rows) -> Term:
    value, gradient = overlap(log_q, log_p)
    return 1 - value, -gradient


def nla(log_q: Rows, log_p: Rows) -> Term:
    value, gradient = overlap(log_q, log_p)
    floored = jnp.maximum(value, _LEAST_OVERLAP)
    return -jnp.log(floored), gradient * jnp.where(value > _LEAST_OVERLAP, -1 / floored, 0.0)


def lk(log_q: Rows, log_p: Rows) -> Term:
    """KL while the overlap is small, turning into total variation as it grows."""
    far, near = kl(log_q, log_p), tv(log_q, log_p)
    share = lax.stop_gradient(jnp.exp(-_LK_SHARPNESS * (1 - near[0])))
    return share * far[0] + (1 - share) * near[0], share * far[1] + (1 - share) * near[1]


DIVERGENCES: dict[str, Callable[[Rows, Rows], Term]] = {
    term.__name__: term for term in (kl, reverse_kl, js, tv, nla, lk)
}
