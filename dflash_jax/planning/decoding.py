"""What one pass of a model reads and multiplies when it decodes."""

import dataclasses
import math

from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.weights import weight_shapes


@dataclasses.dataclass(frozen=True)
class Decoding:
    """Counts of weights and of cached numbers."""

    layers: int
    width: int
    shared: int  # weights that every token meets, with the head
    # For each attention layer, the numbers that it caches for a token, and its window.
    caches: tuple[tuple[int, int | None], ...]
    state: int = 0  # float32 numbers that the recurrent layers keep for a request
    expert_weights: int = 0  # of all routed experts
    chosen: float = 1.0  # the share of a layer's experts that a token goes to
    # A request's tokens choose alike, so each further one counts as this much of a fresh draw.
    fresh_experts: float = 0.46
    vocabulary: int = 0  # the target's, for a drafter
    ranked_logits: int = 0  # for each token, those that a selector searches for its candidates
    # Bytes of a weight, where a checkpoint is quantised.
    shared_bytes: float | None = None
    expert_bytes: float | None = None

    @classmethod
    def of_drafter(cls, spec: DrafterSpec) -> "Decoding":
        """Tables of which a round reads only a few rows do not count."""
        sizes = {name: math.prod(shape) for name, shape in weight_shapes(spec).items()}
        read = sum(n for name, n in sizes.items() if not ("codebook" in name or "_w1" in name))
        return cls(
            layers=len(spec.windows),
            width=spec.hidden_size,
            shared=read + spec.vocabulary.size(spec.vocab_size) * spec.hidden_size,
            caches=tuple((2 * spec.kv_heads * spec.head_dim, window) for window in spec.windows),
            vocabulary=spec.vocab_size,
            ranked_logits=spec.vocab_size if spec.variant.ranks_candidates else 0,
        )

    def flops(self, tokens: float) -> float:
        return 2 * tokens * self.shared + self.routed_flops(tokens)

    def routed_flops(self, tokens: float) -> float:
        return 2 * tokens * self.chosen * self.expert_weights

    def weight_bytes(self, item: int, requests: float = math.inf, tokens: int = 1) -> float:
        """The bytes of weights that a pass over so many tokens of each request reads, or all."""
        draws = requests * (1 + self.fresh_experts * (tokens - 1))
        touched = self.expert_weights * (1 - (1 - self.chosen) ** draws)
        return self.shared * (self.shared_bytes or item) + touched * (self.expert_bytes or item)

    def cache_bytes(self, item: int, context: float) -> float:
        """The bytes of one request's keys and values."""
        return item * sum(size * min(context, window or context) for size, window in self.caches)
