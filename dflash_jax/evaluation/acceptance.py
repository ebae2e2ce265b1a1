"""Rounds of verification, and the statistics that describe them."""

import dataclasses
from collections.abc import Mapping, Sequence

import numpy as np
from jaxtyping import Bool, Float, Int

from dflash_jax.formats.gain import Drafts

_RESAMPLES = 2000
_SAMPLED_DRAFTS_COST = 1.02  # an engine keeps and reads their logits
CHANCES = np.linspace(0, 1, 10_001)


def walk(hits: Bool[np.ndarray, "length-1 S"]) -> list[int]:
    """Tokens gained per round. `hits[i, k]`: the draft at token i has token i + k + 1 right."""
    accepted = np.cumprod(hits, axis=1).sum(1)
    rounds, at = [], 0
    while at < len(hits):
        rounds.append(min(int(accepted[at]) + 1, len(hits) - at))
        at += rounds[-1]
    return rounds


def lengths_by_chance(drafted: int) -> Float[np.ndarray, "drafted chances"]:
    """τ for 1, 2, … tokens at each of `CHANCES`, if each token is as likely as the last."""
    return 1 + np.cumsum(CHANCES ** np.arange(1, drafted + 1)[:, None], axis=0)


@dataclasses.dataclass(frozen=True)
class Acceptance:
    """For each answer, the tokens gained in each round, the target's own token included."""

    rounds: list[list[int]]
    trees: Mapping[int, "Acceptance"] = dataclasses.field(default_factory=dict)  # by budget
    by_tokens: Sequence["Acceptance"] = ()  # with 1, 2, … speculative tokens
    # Only sampled answers have this. All else is with greedy drafts.
    with_sampled_drafts: "Acceptance | None" = None

    def of_first(self, answers: int) -> "Acceptance":
        return Acceptance(
            self.rounds[:answers],
            {budget: tree.of_first(answers) for budget, tree in self.trees.items()},
            [fewer.of_first(answers) for fewer in self.by_tokens],
            self.with_sampled_drafts and self.with_sampled_drafts.of_first(answers),
        )

    def with_better_drafts(self) -> tuple[Drafts, "Acceptance"]:
        other = self.with_sampled_drafts
        if other and other.length > _SAMPLED_DRAFTS_COST * self.length:
            return "sampled", other
        return "greedy", self

    @property
    def length(self) -> float:
        """τ: all tokens over all rounds. NaN if no answer is long enough for a round."""
        count = sum(map(len, self.rounds))
        return sum(map(sum, self.rounds)) / count if count else float("nan")

    @property
    def mean_of_means(self) -> float:
        """The paper's figure, in which a short answer counts as much as a long one."""
        return float(np.mean([np.mean(rounds) for rounds in self.rounds if rounds]))

    def interval(self, baseline: "Acceptance | None" = None) -> tuple[float, float]:
        """95% bootstrap interval over answers: of τ, or of its lead over `baseline` on the same."""
        lengths = self._resampled() - (baseline._resampled() if baseline else 0)
        low, high = np.quantile(lengths, [0.025, 0.975])
        return float(low), float(high)

    def _resampled(self) -> Float[np.ndarray, " resamples"]:
        sums = np.array([(sum(rounds), len(rounds)) for rounds in self.rounds if rounds])
        random = np.random.default_rng(0)
        totals = [
            sums[random.integers(len(sums), size=len(sums))].sum(0) for _ in range(_RESAMPLES)
        ]
        return np.divide(*np.transpose(totals))

    def histogram(self, drafted: int) -> Int[np.ndarray, " S+1"]:
        """How many rounds gained 1, 2, … tokens."""
        gains = np.array([gain for rounds in self.rounds for gain in rounds], int)
        return np.bincount(gains, minlength=drafted + 2)[1:]

    def by_slot(self, drafted: int) -> Float[np.ndarray, " S"]:
        """The share of rounds that gained their k-th drafted token and one more. Sums to τ - 1."""
        counts = self.histogram(drafted)
        return (counts.sum() - counts.cumsum()[:-1]) / max(counts.sum(), 1)
