"""What a step carries over to the next, and its way to and from a checkpoint."""

import functools
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.sharding import Mesh, NamedSharding

from dflash_jax.drafter.layers import Initializer
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.weights import Weights, declarations, weight_shapes
from dflash_jax.training import muon, sharding
from dflash_jax.training.optimizer import Moments
from dflash_jax.training.plan import StepPlan
from dflash_jax.training.sharding import SPLIT, SPLIT_STACK, WHOLE


class State(NamedTuple):
    weights: Weights  # in the compute dtype, replicated
    masters: Weights  # float32, split by rows
    moments: Moments  # likewise


STATE_SPECS: Any = State(WHOLE, SPLIT, Moments(WHOLE, SPLIT, SPLIT, SPLIT_STACK, WHOLE))  # type: ignore[arg-type]


def _from_masters(plan: StepPlan, masters: Weights, moments: Moments | None) -> State:
    shapes = weight_shapes(plan.spec)
    weights = {name: w[: shapes[name][0]].astype(plan.dtype) for name, w in masters.items()}
    return State(weights, masters, moments or plan.optimizer.init(weights, masters))


@functools.lru_cache(4)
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


@functools.lru_cache(4)
def _drawer(mesh: Mesh) -> Any:
    """One small program for each shape compiles far sooner than one for the whole model."""

    def draw(shape: tuple[int, ...], initializer: Initializer, seed: Any, number: Any) -> Any:
        key = jax.random.fold_in(jax.random.key(seed), number)
        return sharding.pad_rows(initializer(key, shape), mesh.size)

    return jax.jit(draw, static_argnums=(0, 1), out_shardings=NamedSharding(mesh, SPLIT))


def random_masters(spec: DrafterSpec, seed: int, mesh: Mesh) -> Weights:
    """Fresh weights, made on the devices and the same for any number of them."""
    draw = _drawer(mesh)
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
    count, mu, nu = (saved["optimizer"][key] for key in ("count", "mu", "nu"))
    alike = muon.names_by_shape({name: mu[name] for name in mu.keys() - nu.keys()})
    unscaled = np.ones(len(plan.spec.target_layers), np.float32)
    scales = saved["optimizer"].get("tap_scales", unscaled)
    moments = Moments(
        sharding.place(np.asarray(count, np.int32), mesh, WHOLE),
        place_masters({name: mu[name] for name in nu}, mesh),
        place_masters(nu, mesh),
        {
            shape: sharding.place(np.array([mu[n] for n in names], np.float32), mesh, SPLIT_STACK)
            for shape, names in alike.items()
        },
        sharding.place(scales, mesh, WHOLE) if plan.optimizer.scales_taps else None,
    )
    return _builder(plan, mesh)(place_masters(saved["weights"], mesh), moments)


def state_to_host(state: State) -> dict[str, Any]:
    """Named, unpadded float32 arrays."""

    def fetch(split: Any) -> dict[str, np.ndarray]:
        return {name: sharding.to_host(x)[: len(state.weights[name])] for name, x in split.items()}

    (count, mu, nu, momenta, scales), alike = state.moments, muon.names_by_shape(state.weights)
    optimizer: dict[str, Any] = {"count": sharding.to_host(count), "mu": fetch(mu), "nu": fetch(nu)}
    for shape, stack in momenta.items():
        optimizer["mu"] |= zip(alike[shape], sharding.to_host(stack)[:, : shape[0]], strict=True)
    if scales is not None:
        optimizer["tap_scales"] = sharding.to_host(scales)
    return {"weights": fetch(state.masters), "optimizer": optimizer}
