"""Running the real step on hand-made packs."""

import dataclasses
import functools

import jax
import numpy as np

from dflash_jax.data.packs import make_pack
from dflash_jax.drafter.objective import Frozen, Objective
from dflash_jax.training import sharding, state, step
from dflash_jax.training.plan import StepPlan
from tests.numeric import SPEC, random_weights

PLAN = StepPlan(SPEC, packs=1, tokens=48, anchors=6, objective=Objective(gamma=4.0))
_compile = functools.cache(step.compile_step)


def plan_with(**changes):
    return dataclasses.replace(PLAN, **changes)


def frozen_for(spec):
    shape = 2, spec.vocab_size, spec.hidden_size
    return Frozen(*np.random.default_rng(7).normal(0, 0.3, shape).astype(np.float32))


def random_pack(plan, seed, lengths=(20, 25), prompt=4):
    """(features, tokens, supervised, positions, anchor_seed)."""
    rng = np.random.default_rng(seed)
    documents = [(rng.integers(90, size=n), np.arange(n) >= prompt) for n in lengths]
    features = rng.normal(size=(plan.tokens, plan.feature_width)).astype(np.float32)
    return features, *make_pack(documents, plan.tokens)[:3], np.array([0, seed], np.uint32)


def batch_of(packs):
    return step.Batch(*(np.stack(field) for field in zip(*packs, strict=True)))


def gradients(plan, weights, packs):
    """The loss and gradient as the step computes them on one device."""
    mesh, frozen = sharding.make_mesh(jax.devices()[:1]), frozen_for(plan.spec)
    frozen = step.prepare_frozen(plan, mesh, *frozen)
    whole = {"in_specs": sharding.WHOLE, "out_specs": sharding.WHOLE, "check_vma": False}
    local = jax.shard_map(functools.partial(step.local_gradients, plan), mesh=mesh, **whole)
    weights = {name: weight.astype(plan.dtype) for name, weight in weights.items()}
    found, sums = jax.jit(local)(weights, frozen, batch_of(packs))
    return sums[0], found


class Trainer:
    def __init__(self, plan, devices=1, weights=None, saved=None):
        self.mesh = mesh = sharding.make_mesh(jax.devices()[:devices])
        self.step = _compile(plan, mesh, np.float32)
        matrices = (sharding.place(x, mesh, sharding.WHOLE) for x in frozen_for(plan.spec))
        self.frozen = step.prepare_frozen(plan, mesh, *matrices)
        if saved:
            self.state = state.state_from_host(plan, mesh, saved)
        else:
            masters = state.place_masters(weights or random_weights(plan.spec), mesh)
            self.state = state.new_state(plan, mesh, masters)

    def __call__(self, packs, rate=1e-2):
        batch = jax.tree.map(
            lambda x: sharding.place(x, self.mesh, sharding.SPLIT), batch_of(packs)
        )
        self.state, metrics = self.step(self.state, self.frozen, batch, np.float32(rate))
        return jax.device_get(metrics)

    def arrays(self):
        return state.state_to_host(self.state)
