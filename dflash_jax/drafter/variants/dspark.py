"""DSpark: every slot predicts, the previous token biases its logits, and it rates its own draft."""

from __future__ import annotations

import dataclasses
from typing import TYPE_CHECKING, Any, ClassVar, Literal

import jax
import jax.numpy as jnp
import optax
from flax import nnx
from jaxtyping import Array, Bool, Float, Int

from dflash_jax.drafter.layers import Linear, lookup
from dflash_jax.drafter.scoring import Scorer
from dflash_jax.drafter.variants.dflash import DFlash
from dflash_jax.kernels import terms
from dflash_jax.kernels.distillation import score_logits
from dflash_jax.kernels.vocabulary import Scores, by_chunks, wide_logits

if TYPE_CHECKING:
    from dflash_jax.drafter.model import Drafter
    from dflash_jax.drafter.spec import DrafterSpec


class MarkovHead(nnx.Module):
    """The logits gain w2·w1[previous token]."""

    def __init__(self, tokens: int, rows: int, rank: int, rngs: nnx.Rngs) -> None:
        self.markov_w1 = Linear(rank, tokens, rngs)
        self.markov_w2 = Linear(rank, rows, rngs)


class ConfidenceHead(nnx.Module):
    def __init__(self, inputs: int, rngs: nnx.Rngs) -> None:
        self.proj = Linear(inputs, 1, rngs, bias=True)


@dataclasses.dataclass(frozen=True)
class DSpark(DFlash):
    name = "dspark"
    architectures = ("Qwen3DSparkModel", "DSparkDraftModel")
    engines = ("vLLM", "SGLang")
    method = "dspark"
    block_size = 7
    # 0.9·‖p - q‖₁ is 1.8 times the total variation.
    recipe: ClassVar[dict[str, Any]] = {
        "terms": {"ce": 0.1, "tv": 1.8},
        "weighting": "decay",
        "gamma": 4.0,
    }
    reads_teacher = True
    independent_slots = False

    markov_rank: int = 256
    markov_head_type: Literal["vanilla"] = "vanilla"
    enable_confidence_head: bool = True
    confidence_head_with_markov: bool = True
    sample_from_anchor: bool = True

    @property
    def first_slot(self) -> int:
        return 0 if self.sample_from_anchor else 1

    def config(self, shared: dict[str, Any]) -> dict[str, Any]:
        """Engines look for these keys at the top level."""
        own = dataclasses.asdict(self)
        if not self.sample_from_anchor:
            own["dspark_bonus_anchor"] = True
        return shared | shared["dflash_config"] | own

    def heads(self, spec: DrafterSpec, rngs: nnx.Rngs) -> dict[str, nnx.Module]:
        rows, rank = spec.vocabulary.size(spec.vocab_size), self.markov_rank
        heads: dict[str, nnx.Module] = {
            "markov_head": MarkovHead(spec.vocab_size, rows, rank, rngs)
        }
        if self.enable_confidence_head:
            inputs = spec.hidden_size + rank * self.confidence_head_with_markov
            heads["confidence_head"] = ConfidenceHead(inputs, rngs)
        return heads

    def counted(self, supervised: Bool[Array, "A S"]) -> Bool[Array, "A S"]:
        """Supervision ends at a block's first unsupervised slot."""
        return jnp.cumprod(supervised, axis=1) > 0

    def score(self, drafter: Any, states: Float[Array, "rows H"], scorer: Scorer) -> Scores:
        """Adds the confidence's cross-entropy against the overlap of drafter and teacher."""
        markov, teacher = drafter.markov_head, scorer.teacher
        assert teacher is not None
        previous, w2 = (
            lookup(markov.markov_w1.weight[...], scorer.previous),
            markov.markov_w2.weight[...],
        )
        w2 = w2 if len(w2) == len(scorer.matrix) else scorer.vocabulary.rows_of(w2)

        # w2 needs the logits' gradient once the slots' weights are known, so they are recomputed.
        @jax.checkpoint
        def chunk(states: Array, previous: Array, labels: Array, at: Array) -> tuple[Scores, Array]:
            logits = drafter.spec.squash(wide_logits(states, scorer.matrix))
            logits, log_p = logits + wide_logits(previous, w2), teacher(at)
            overlap = terms.overlap(jax.nn.log_softmax(jax.lax.stop_gradient(logits)), log_p)
            return score_logits(logits, labels, log_p, scorer.terms)[0], overlap[0][:, 0]

        scores, overlap = by_chunks(chunk, scorer.head, states, previous, scorer.labels, scorer.at)
        if not self.enable_confidence_head:
            return scores
        inputs = [states, previous] if self.confidence_head_with_markov else [states]
        confidence = drafter.confidence_head.proj(jnp.concatenate(inputs, -1))[:, 0]
        doubt = optax.sigmoid_binary_cross_entropy(confidence.astype(jnp.float32), overlap)
        return scores._replace(loss=scores.loss + doubt)

    def choose(
        self,
        drafter: Drafter,
        states: Float[Array, "A S H"],
        head: Float[Array, "V H"],
        anchor_tokens: Int[Array, " A"],
    ) -> Int[Array, "A S"]:
        spec, markov = drafter.spec, drafter.markov_head  # type: ignore[attr-defined]
        w1, w2 = markov.markov_w1.weight[...], markov.markov_w2.weight[...]

        def best(own: Array, previous: Array) -> Array:
            return (spec.squash(wide_logits(own, head)) + wide_logits(w1[previous], w2)).argmax(-1)

        def next_token(previous: Array, own: Array) -> tuple[Array, Array]:
            token = spec.vocabulary.tokens_at(by_chunks(best, head, own, previous))
            return token, token

        return jax.lax.scan(next_token, anchor_tokens, states.swapaxes(0, 1))[1].T
