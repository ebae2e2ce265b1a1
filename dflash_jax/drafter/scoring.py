"""What the slots of one pack are scored against, and the kernel that scores them."""

import dataclasses
from collections.abc import Mapping

from jaxtyping import Array, Float, Int

from dflash_jax.drafter.subset import Subset
from dflash_jax.kernels import fp8
from dflash_jax.kernels.attention import Backend
from dflash_jax.kernels.distillation import Teacher, distill
from dflash_jax.kernels.vocabulary import Head, Scores, Squash, cross_entropy, with_slope


@dataclasses.dataclass(frozen=True)
class Scorer:
    """Rows are the predicting slots of all blocks."""

    head: Head  # the rows of `vocabulary`
    vocabulary: Subset
    squash: Squash  # the drafter's own
    labels: Int[Array, " rows"]  # rows of the head
    previous: Int[Array, " rows"]  # the true token before each label
    at: Int[Array, " rows"]  # its position, at which the teacher predicts the label
    teacher: Teacher | None
    terms: Mapping[str, float]
    backend: Backend

    @property
    def matrix(self) -> Float[Array, "V H"]:
        assert not isinstance(self.head, fp8.Quantized)
        return self.head

    def score(self, states: Float[Array, "rows H"], top: int = 0) -> Scores:
        if set(self.terms) == {"ce"} and self.squash == Squash():
            scores = with_slope(
                lambda x: cross_entropy(x, self.head, self.labels, self.backend, top), states
            )
            return scores._replace(loss=self.terms["ce"] * scores.loss)
        taught = self.labels, self.teacher, self.at, self.terms
        return with_slope(lambda x: distill(x, self.matrix, self.squash, *taught, top), states)
