"""Evaluation during a run: replay of the held-out prompts, on this process's first device."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax

from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.weights import Weights
from dflash_jax.evaluation.acceptance import Acceptance
from dflash_jax.evaluation.evaluator import Evaluator, Matrices
from dflash_jax.evaluation.replay import Replay
from dflash_jax.features.sources import FeatureSource

NEUTRAL_QUESTION = "Write a Python function that tests whether a number is prime, and explain it."


class HeldOut(NamedTuple):
    replay: Replay  # an answer past the `prompts` is to the neutral question, and does not count
    features: FeatureSource  # made once, since the target is busy with batches later
    prompts: int
    context: int
    cut_share: float
    later_turns: int = 0
    sampled: "HeldOut | None" = None  # the same prompts at serving settings that are not greedy


class Validation:
    def __init__(
        self,
        spec: DrafterSpec,
        evaluator: Evaluator,
        matrices: Matrices,
        held_out: HeldOut,
        now: Callable[[], float],
    ) -> None:
        self._spec, self._evaluator, self._matrices = spec, evaluator, _local(matrices)
        self.held_out, self._now = held_out, now
        self.latest: Acceptance | None = None  # with the neutral question

    def _measure(self, weights: Weights, held_out: HeldOut, by_tokens: bool = False) -> Acceptance:
        replay, features = held_out.replay, held_out.features
        return self._evaluator.measure(weights, self._matrices, replay, features, by_tokens)

    def by_tokens(self, weights: Weights, held_out: HeldOut) -> list[float]:
        """τ with 1, 2, … speculative tokens. The weights may lie on the host."""
        [device] = self._matrices.head.devices()
        found = self._measure(jax.device_put(_local(weights), device), held_out, by_tokens=True)
        _, better = found.of_first(held_out.prompts).with_better_drafts()
        return [fewer.length for fewer in better.by_tokens]

    def _sampled_metrics(self, weights: Weights) -> dict[str, float]:
        if not self.held_out.sampled:
            return {}
        drafts, found = self._measure(weights, self.held_out.sampled).with_better_drafts()
        return {
            "eval_sampled_accept_length": found.length,
            "eval_samples_drafts": int(drafts == "sampled"),
        }

    def metrics(self, weights: Weights) -> dict[str, float]:
        began = self._now()
        self.latest = self._measure(_local(weights), self.held_out)
        found = self.latest.of_first(self.held_out.prompts)
        low, high = found.interval() if any(found.rounds) else (math.nan, math.nan)
        slots = enumerate(found.by_slot(self._spec.drafted).tolist(), 1)
        return {
            "eval_accept_length": found.length,
            "eval_interval_low": low,
            "eval_interval_high": high,
            **{f"eval_tree_{budget}": tree.length for budget, tree in found.trees.items()},
            **{f"eval_slot_{slot}": share for slot, share in slots},
            **self._sampled_metrics(_local(weights)),
            "eval_seconds": self._now() - began,
        }


def _local(replicated: Any) -> Any:
    return jax.tree.map(
        lambda x: x.addressable_data(0) if isinstance(x, jax.Array) else x, replicated
    )
