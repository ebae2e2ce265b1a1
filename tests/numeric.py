"""Comparing arrays, and small random drafters."""

import dataclasses

import jax
import numpy as np
from flax import nnx

from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.weights import weight_shapes

SPEC = DrafterSpec(32, 48, 4, 2, 16, (6, None), 4, (0, 2), 4, 97, 96, 1e4)


def spec_with(**changes):
    return dataclasses.replace(SPEC, **changes)


def random_weights(spec, seed=0):
    """Large enough that attention is far from uniform, and no norm weight is 1."""
    rng = np.random.default_rng(seed)
    return {
        name: (
            rng.normal(size=shape) / shape[1] ** 0.5
            if len(shape) == 2
            else rng.uniform(0.5, 1.5, shape)
        ).astype(np.float32)
        for name, shape in weight_shapes(spec).items()
    }


def weights_of(drafter):
    flat = nnx.to_flat_state(nnx.state(drafter, nnx.Param))
    return {".".join(map(str, path)): param[...] for path, param in flat}


def assert_close(ours, reference, tolerance):
    """Every leaf is within `tolerance` of the reference, in relative norm."""
    leaves = jax.tree.leaves_with_path(ours)
    assert leaves
    for (path, a), b in zip(leaves, jax.tree.leaves(reference), strict=True):
        a, b = np.asarray(a, np.float64), np.asarray(b, np.float64)
        assert a.shape == b.shape
        error = np.linalg.norm(a - b) / max(np.linalg.norm(b), 1e-20)
        assert error <= tolerance, f"{jax.tree_util.keystr(path)} is off by {error:.2e}"


def assert_equal(ours, reference):
    jax.tree.map(np.testing.assert_array_equal, ours, reference)


def with_gradients(function, cotangent, *inputs):
    def both(cotangent, *inputs):
        out, pull = jax.vjp(function, *inputs)
        return out, pull(cotangent)

    return jax.jit(both)(cotangent, *inputs)
