"""DFlash 2: causal convolutions around each sublayer, and a selector that links a block's slots."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from jaxtyping import Array, Float, Int

from dflash_jax.drafter.layers import Linear, lookup
from dflash_jax.drafter.scoring import Scorer
from dflash_jax.drafter.variants.dflash import DFlash
from dflash_jax.errors import UserError
from dflash_jax.kernels.vocabulary import Scores, by_chunks, top_tokens, wide_logits

if TYPE_CHECKING:
    from dflash_jax.drafter.model import Drafter
    from dflash_jax.drafter.spec import DrafterSpec


class Convolutions(nnx.Module):
    """conv_1(sublayer(conv_0(x))), with conv(y)[t] = Σ_j (base[j] + dynamic(x)[t, j])·y[t - j].

    A group of channels shares its dynamic part. Nothing precedes a block's first slot.
    """

    def __init__(self, size: int, taps: int, group: int, rngs: nnx.Rngs) -> None:
        self.base_kernel = nnx.Param(jnp.zeros((2, taps, size)))
        self.kernel_projection = Linear(size, 2 * taps * size // group, rngs)

    def __call__(
        self, sublayer: Callable[[Array], Array], x: Float[Array, "A B H"]
    ) -> Float[Array, "A B H"]:
        (anchors, slots, _), taps = x.shape, self.base_kernel.shape[1]
        dynamic = self.kernel_projection(x).reshape(anchors, slots, 2, taps, -1, 1)
        base = self.base_kernel[...].reshape(2, taps, dynamic.shape[-2], -1)
        inner = sublayer(_convolve(x, base[0], dynamic[:, :, 0]))
        return _convolve(inner, base[1], dynamic[:, :, 1])


@jax.checkpoint  # the backward pass needs the inputs only, not their float32 products
def _convolve(
    y: Float[Array, "A B H"],
    base: Float[Array, "taps groups size"],
    dynamic: Float[Array, "A B taps groups 1"],
) -> Float[Array, "A B H"]:
    grouped = y.reshape(*y.shape[:2], *base.shape[1:])
    total = jnp.zeros(grouped.shape, jnp.float32)
    for j in range(len(base)):
        earlier = jnp.pad(grouped, ((0, 0), (j, 0), (0, 0), (0, 0)))[:, : y.shape[1]]
        total += (base[j].astype(jnp.float32) + dynamic[:, :, j]) * earlier
    return total.astype(y.dtype).reshape(y.shape)


class Selector(nnx.Module):
    def __init__(self, size: int, vocabulary: int, rank: int, rngs: nnx.Rngs) -> None:
        self.predecessor_codebook = nnx.Param(jnp.zeros((vocabulary, rank)))
        self.successor_codebook = nnx.Param(jnp.zeros((vocabulary, rank)))
        self.hidden_projection = Linear(size, rank, rngs)

    def __call__(
        self,
        states: Float[Array, "rows H"],
        previous: Int[Array, " rows"],
        candidates: Int[Array, "rows count"],
    ) -> Float[Array, "rows count"]:
        """What each candidate's logit gains when it follows `previous`."""
        context = lookup(self.predecessor_codebook[...], previous) * self.hidden_projection(states)
        return _dots(context, lookup(self.successor_codebook[...], candidates))


def _dots(a: Float[Array, "rows n"], b: Float[Array, "rows count n"]) -> Float[Array, "rows count"]:
    # Not a matrix product, so that the compiler reads `b`'s rows where they lie.
    return (a[:, None].astype(jnp.float32) * b).sum(-1)


@dataclasses.dataclass(frozen=True)
class DFlash2(DFlash):
    name = "dflash2"
    architectures = ("DFlash2DraftModel",)
    independent_slots = False
    reducible = False

    conv_kernel_size: int = 2
    conv_group_size: int = 16
    selector_rank: int = 256
    selector_top_k: int = 16

    def check(self, spec: DrafterSpec) -> None:
        if spec.hidden_size % self.conv_group_size or self.selector_top_k > spec.vocab_size:
            raise UserError(
                f"drafter.kind=dflash2 needs a hidden size that {self.conv_group_size} divides and "
                f"{self.selector_top_k} tokens, not {spec.hidden_size} and {spec.vocab_size}."
            )

    def wrapper(self, spec: DrafterSpec, rngs: nnx.Rngs) -> Convolutions:
        return Convolutions(spec.hidden_size, self.conv_kernel_size, self.conv_group_size, rngs)

    def heads(self, spec: DrafterSpec, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        selector = Selector(spec.hidden_size, spec.vocab_size, self.selector_rank, rngs)
        return {"candidate_selector": selector}

    def initial_weight(self, name: str, shape: tuple[int, ...]) -> np.ndarray | None:
        """The convolutions start as the identity, and the selector changes no logit."""
        if not name.endswith(("base_kernel", "kernel_projection.weight", "successor_codebook")):
            return super().initial_weight(name, shape)
        weight = np.zeros(shape, np.float32)
        if name.endswith("base_kernel"):
            weight[:, 0] = 1
        return weight

    def score(self, drafter: Drafter, states: Float[Array, "rows H"], scorer: Scorer) -> Scores:
        """Adds the selector's cross-entropy over the candidates, given the true previous token."""
        scores, labels = scorer.score(states, self.selector_top_k), scorer.labels
        assert scores.top is not None
        found = (scores.top == labels[:, None]).any(-1)
        rows = scores.top.at[:, -1].set(jnp.where(found, scores.top[:, -1], labels))
        logits = drafter.spec.squash(_dots(states, scorer.matrix[rows]))
        selector: Any = drafter.candidate_selector  # type: ignore[attr-defined]
        logits += selector(states, scorer.previous, scorer.vocabulary.tokens_at(rows))
        label = jnp.where(rows == labels[:, None], logits, 0.0).sum(-1)
        loss = scores.loss + jax.nn.logsumexp(logits, -1) - label
        return scores._replace(loss=loss, hit=found & (label == logits.max(-1)))

    def choose(
        self,
        drafter: Drafter,
        states: Float[Array, "A S H"],
        head: Float[Array, "V H"],
        anchor_tokens: Int[Array, " A"],
    ) -> Int[Array, "A S"]:
        def best(rows: Array) -> tuple[Array, Array]:
            return top_tokens(wide_logits(rows, head), self.selector_top_k)

        def next_token(previous: Array, slot: Any) -> tuple[Array, Array]:
            own, logits, candidates = slot
            selector: Any = drafter.candidate_selector  # type: ignore[attr-defined]
            scores = drafter.spec.squash(logits) + selector(own, previous, candidates)
            token = jnp.take_along_axis(candidates, scores.argmax(-1)[:, None], 1)[:, 0]
            return token, token

        by_slot = states.swapaxes(0, 1)
        top = by_chunks(best, head, by_slot.reshape(-1, states.shape[-1]))
        slots = by_slot, *(x.reshape(*by_slot.shape[:2], -1) for x in top)
        return jax.lax.scan(next_token, anchor_tokens, slots)[1].T
