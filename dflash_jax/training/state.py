"""What a step carries over to the next, and its way to and from a checkpoint."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
import optax
from jax.sharding import Mesh, NamedSharding

from dflash_jax.drafter.layers import Initializer
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.weights import Weights, declarations, weight_shapes
from dflash_jax.training import sharding
from dflash_jax.training.plan import StepPlan
from dflash_jax.training.sharding import SPLIT, WHOLE


class State(NamedTuple):
    weights: Weights  # in the compute dtype, replicated
    masters: Weights  # float32, split by rows
    moments: optax.ScaleByAdamState  # likewise


STATE_SPECS: Any = State(WHOLE, SPLIT, optax.ScaleByAdamState(WHOLE, SPLIT, SPLIT))  # type: ignore[arg-type]


def _from_masters(plan: StepPlan, masters: Weights, moments: Any) -> State:
    shapes = weight_shapes(plan.spec)
    weights = {name: w[: shapes[name][0]].astype(plan.dtype) for name, w in masters.items()}
    return State(weights, masters, plan.optimizer.init(masters) if moments is None else moments)


def _builder(plan: StepPlan, mesh: Mesh) -> Any:
    return jax.jit(
        functools.partial(_from_masters, plan),
        out_shardings=jax.tree.map(lambda s: NamedSharding(mesh, s), STATE_SPECS),
        donate_argnums=(0, 1),
    )


def abstract_state(plan: StepPlan, mesh: Mesh) -> State:
    masters = {
        name: jax.ShapeDtypeStruct((rows + -rows % mesh.size, *rest), np.float32)
        for name, (rows, *rest) in weight_shapes(plan.spec).items()
    }
    return _builder(plan, mesh).eval_shape(masters, None)


def random_masters(spec: DrafterSpec, seed: int, mesh: Mesh) -> Weights:
    """Fresh weights, made on the devices and the same for any number of them."""

    # One small program per shape compiles far sooner than one program for the whole model.
    @functools.partial(jax.jit, static_argnums=(0, 1), out_shardings=NamedSharding(mesh, SPLIT))
    def draw(shape: tuple[int, ...], initializer: Initializer, seed: Any, number: Any) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), number)
        return sharding.pad_rows(initializer(key, shape), mesh.size)

    return {
        name: draw(declared.shape, declared.initializer, np.uint32(seed), number)
        for number, (name, declared) in enumerate(sorted(declarations(spec).items()))
    }


def place_masters(weights: dict[str, np.ndarray], mesh: Mesh) -> Weights:
    return {
        name: sharding.place(np.array(w, np.float32), mesh, SPLIT) for name, w in weights.items()
    }


def new_state(plan: StepPlan, mesh: Mesh, masters: Weights) -> State:
    return _builder(plan, mesh)(masters, None)


def state_from_host(plan: StepPlan, mesh: Mesh, saved: Any) -> State:
    """The inverse of `state_to_host`, on any number of devices."""
    optimizer = saved["optimizer"]
    moments = optax.ScaleByAdamState(
        sharding.place(np.asarray(optimizer["count"], np.int32), mesh, WHOLE),
        place_masters(optimizer["mu"], mesh),
        place_masters(optimizer["nu"], mesh),
    )
    return _builder(plan, mesh)(place_masters(saved["weights"], mesh), moments)


def state_to_host(state: State) -> dict[str, Any]:
    """Named, unpadded float32 arrays."""

    def fetch(split: Any) -> dict[str, np.ndarray]:
        return {name: sharding.to_host(x)[: len(state.weights[name])] for name, x in split.items()}

    count, mu, nu = state.moments
    optimizer = {"count": sharding.to_host(count), "mu": fetch(mu), "nu": fetch(nu)}
    return {"weights": fetch(state.masters), "optimizer": optimizer}
