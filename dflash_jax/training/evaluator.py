"""Evaluation during a run: replay of the held-out prompts, on this process's first device."""

import functools
import time
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.sharding import Mesh, SingleDeviceSharding

from dflash_jax.drafter.weights import Weights
from dflash_jax.evaluation.acceptance import Acceptance
from dflash_jax.evaluation.replay import Replay, jit_draft
from dflash_jax.kernels.compiler import compile_for
from dflash_jax.target.extractors import Extractor
from dflash_jax.target.handoff import to_numpy
from dflash_jax.training.plan import StepPlan
from dflash_jax.training.step import abstract_inputs


def compile_draft(
    plan: StepPlan, mesh: Mesh, target_dtype: Any, budgets: Sequence[int]
) -> jax.stages.Compiled:
    device = mesh.local_devices[0]
    start, frozen, batch, _ = abstract_inputs(plan, mesh, target_dtype)

    def local(shape: tuple[int, ...], dtype: Any) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct(shape, dtype, sharding=SingleDeviceSharding(device))

    whole = jax.tree.map(
        lambda x: local(x.shape, x.dtype), (start.weights, *[frozen.embedding] * 2)
    )
    pack = [local(x.shape[1:], x.dtype) for x in (batch.features, batch.tokens, batch.positions)]
    draft = jit_draft(plan.spec, plan.backend, budgets)
    return compile_for(draft.lower(*whole, *pack, local((plan.anchors,), "i4")), device)


class Evaluator:
    """The target's features of its answers are computed once, and kept on the host."""

    def __init__(
        self,
        plan: StepPlan,
        replay: Replay,
        extractor: Extractor,
        matrices: tuple[jax.Array, jax.Array],
        program: Callable[[], jax.stages.Compiled],
        budgets: Sequence[int],
    ) -> None:
        self.replay, self._plan, self._budgets = replay, plan, budgets
        self._matrices, self._program = matrices, program
        self._features = [
            np.array(to_numpy(extractor(p.tokens, p.positions))) for p in replay.packs
        ]
        self.latest: Acceptance | None = None

    def __call__(self, weights: Weights) -> Acceptance:
        local = jax.tree.map(lambda x: x.addressable_shards[0].data, (weights, *self._matrices))
        draft, device = functools.partial(self._program(), *local), local[1].device
        self.latest = self.replay.measure(
            draft, lambda n, _: self._features[n], self._plan.anchors, device, self._budgets
        )
        return self.latest

    def row(self, weights: Weights) -> dict[str, float]:
        """An evaluation as metrics."""
        began = time.perf_counter()
        found = self(weights)
        slots = enumerate(found.by_slot(self._plan.spec.drafted).tolist(), 1)
        return {
            "eval_accept_length": found.length,
            **{f"eval_tree_{budget}": tree.length for budget, tree in found.trees.items()},
            **{f"eval_slot_{slot}": share for slot, share in slots},
            "eval_seconds": time.perf_counter() - began,
        }
