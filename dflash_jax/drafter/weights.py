"""A drafter's weights as a flat dictionary, under the names that checkpoints and engines use."""

import functools
from collections.abc import Mapping
from typing import Any, NamedTuple

from flax import nnx
from jaxtyping import Array

from dflash_jax.drafter.layers import Initializer, Linear
from dflash_jax.drafter.model import Drafter
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.kernels import fp8
from dflash_jax.kernels.backends import load_kernels
from dflash_jax.kernels.interface import Kernels

Weights = dict[str, Array]


class Declaration(NamedTuple):
    shape: tuple[int, ...]
    initializer: Initializer


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def is_hidden_matrix(name: str) -> bool:
    """The large matrices between hidden states, which fp8 and Muon apply to."""
    return name == "fc.weight" or (name.startswith("layers.") and name.endswith("_proj.weight"))


@functools.lru_cache(maxsize=16)
def _skeleton(spec: DrafterSpec, kernels: Kernels) -> tuple[Any, dict[tuple[Any, ...], Any]]:
    graph, state = nnx.split(Drafter(spec, kernels))
    return graph, dict(nnx.to_flat_state(state))


def declarations(spec: DrafterSpec) -> dict[str, Declaration]:
    """Each weight as its module declares it."""
    _, params = _skeleton(spec, load_kernels("xla"))
    return {_name(path): Declaration(p.shape, p.initializer) for path, p in params.items()}


def weight_shapes(spec: DrafterSpec) -> dict[str, tuple[int, ...]]:
    return {name: declared.shape for name, declared in declarations(spec).items()}


def quantize_weights(weights: Weights, kernels: Kernels) -> dict[str, fp8.Quantized]:
    large = filter(is_hidden_matrix, weights)
    return {name: kernels.quantize(weights[name], fp8.E4M3) for name in large}


def build_drafter(
    spec: DrafterSpec,
    weights: Mapping[str, Array],
    kernels: Kernels | None = None,
    quantized: Mapping[str, fp8.Quantized] | None = None,
) -> Drafter:
    """The drafter with these weights, by default on the `xla` back end.

    With `quantized`, its products run in fp8.
    """
    graph, paths = _skeleton(spec, kernels or load_kernels("xla"))
    flat = {path: nnx.Param(weights[_name(path)]) for path in paths}
    drafter = nnx.merge(graph, nnx.from_flat_state(flat))
    if quantized:
        for path, module in list(nnx.iter_graph(drafter)):
            if isinstance(module, Linear):
                module.quantized = nnx.data(quantized.get(_name((*path, "weight"))))
    return drafter
