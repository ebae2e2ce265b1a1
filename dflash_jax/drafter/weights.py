"""A drafter's weights as a flat dictionary, under the names that checkpoints and engines use."""

import functools
from collections.abc import Mapping
from typing import Any

from flax import nnx
from jaxtyping import Array

from dflash_jax.drafter.layers import Linear
from dflash_jax.drafter.model import Drafter
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.kernels import fp8
from dflash_jax.kernels.attention import Backend

Weights = dict[str, Array]


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def is_hidden_matrix(name: str) -> bool:
    """The large matrices between hidden states, which fp8 and Muon apply to."""
    return name == "fc.weight" or (name.startswith("layers.") and name.endswith("_proj.weight"))


@functools.cache
def _skeleton(spec: DrafterSpec) -> tuple[Any, dict[tuple[Any, ...], tuple[int, ...]]]:
    graph, state = nnx.split(nnx.eval_shape(lambda: Drafter(spec, nnx.Rngs(0))))
    return graph, {path: param.shape for path, param in nnx.to_flat_state(state)}


def weight_shapes(spec: DrafterSpec) -> dict[str, tuple[int, ...]]:
    return {_name(path): shape for path, shape in _skeleton(spec)[1].items()}


def quantize_weights(weights: Weights, backend: Backend) -> dict[str, fp8.Quantized]:
    large = filter(is_hidden_matrix, weights)
    return {name: fp8.quantize(weights[name], fp8.E4M3, backend) for name in large}


def build_drafter(
    spec: DrafterSpec,
    weights: Mapping[str, Array],
    quantized: Mapping[str, fp8.Quantized] | None = None,
) -> Drafter:
    """The drafter with these weights. With `quantized`, its products run in fp8."""
    graph, paths = _skeleton(spec)
    flat = {path: nnx.Param(weights[_name(path)]) for path in paths}
    drafter = nnx.merge(graph, nnx.from_flat_state(flat))
    if quantized:
        for path, module in list(nnx.iter_graph(drafter)):
            if isinstance(module, Linear):
                module.quantized = nnx.data(quantized.get(_name((*path, "weight"))))
    return drafter
