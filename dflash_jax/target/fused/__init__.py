"""The layers of a narrow Llama or Qwen, in nine kernels each and without torch's compiler.

On so small a target that compiler takes longer than a short run's steps.
"""

import operator
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn.functional import linear

from dflash_jax.target.load import Target

_NARROW = 1024  # hidden size; up to it, a joined copy of some weights takes little memory
_FAMILIES = "llama", "mistral", "qwen2", "qwen3"
_FIXED_ROPES = "default", "linear", "llama3", "yarn"


def can_fuse(target: Target, windows: set[int | None]) -> bool:
    """`windows` are those that its layers have asked for."""
    config, layer = target.info.config, target.layers[0]
    modules = [f"transformers.models.{name}.modeling_{name}" for name in _FAMILIES]
    return (
        all(type(each).__module__ in modules for each in target.layers)
        and target.dtype == torch.bfloat16
        and not target.in_fp8
        and config.hidden_size <= _NARROW
        and layer.self_attn.head_dim in (16, 32, 64, 128)
        and config.hidden_act == "silu"
        and layer.self_attn.o_proj.bias is None
        and layer.mlp.down_proj.bias is None
        and target.info.rope.get("rope_type") in _FIXED_ROPES
        and windows == {None}
    )


def compile_side_by_side(launches: Sequence[Callable[[], object]], device: torch.device) -> None:
    """A Triton kernel's first launch takes about a second, mostly in other processes."""
    from triton.runtime import driver

    driver.active.get_current_device()  # Triton sets up its driver without a lock
    with ThreadPoolExecutor(len(launches), "fused", torch.cuda.set_device, (device,)) as threads:
        list(threads.map(operator.call, launches))


class _Joined(NamedTuple):
    """Linear layers that read one input, as one."""

    weight: Float[Tensor, "out in"]
    bias: Float[Tensor, " out"] | None

    @classmethod
    def of(cls, *parts: Any) -> "_Joined":
        bias = None if parts[0].bias is None else torch.cat([part.bias for part in parts])
        return cls(torch.cat([part.weight for part in parts]), bias)


def _head_norms(attention: Any) -> list[Any]:
    return [getattr(attention, name, None) for name in ("q_norm", "k_norm")]


class FusedLayers:
    """Calling it gives what `Target.tap` does for a pack. The host never waits for the device."""

    def __init__(self, target: Target, taps: Sequence[int]) -> None:
        self._target, self._taps = target, taps
        self._layers = [
            (
                layer,
                _Joined.of(layer.self_attn.q_proj, layer.self_attn.k_proj, layer.self_attn.v_proj),
                _Joined.of(layer.mlp.gate_proj, layer.mlp.up_proj),
            )
            for layer in target.layers[: max(taps) + 1]
        ]

    def first_launches(self, size: int) -> list[Callable[[], object]]:
        """One of each kernel that a pack of `size` tokens takes. They can run in any order."""
        from dflash_jax.target.fused import triton as kernels

        layer, to_qkv, to_gate_and_up = self._layers[0]
        attention, heads = layer.self_attn, self._target.info.config.num_attention_heads
        zeros, head_dim = self._target.embedding.new_zeros, attention.head_dim
        stream, both = zeros(size, to_qkv.weight.shape[1]), zeros(size, len(to_gate_and_up.weight))
        qkv, angles = zeros(size, len(to_qkv.weight) // head_dim, head_dim), zeros(size, head_dim)
        return [
            lambda: kernels.norm(stream, layer.input_layernorm),
            lambda: kernels.rotate(qkv, heads, angles, angles, *_head_norms(attention)),
            lambda: kernels.attend(qkv, heads, zeros(size, dtype=torch.long), attention.scaling),
            lambda: kernels.swiglu(both),
        ]

    def __call__(
        self, tokens: Int[Tensor, " T"], positions: Int[Tensor, " T"]
    ) -> Float[Tensor, "T F"]:
        from dflash_jax.target.fused import triton as kernels

        target, heads = self._target, self._target.info.config.num_attention_heads
        stream = target.embedding[tokens]
        cos, sin = (x[0] for x in target.decoder.rotary_emb(stream, positions[None]))
        features = stream.new_empty(len(tokens), len(self._taps), stream.shape[1])
        for number, (layer, to_qkv, to_gate_and_up) in enumerate(self._layers):
            attention = layer.self_attn
            qkv = linear(kernels.norm(stream, layer.input_layernorm), *to_qkv)
            qkv = qkv.unflatten(1, (-1, attention.head_dim))
            kernels.rotate(qkv, heads, cos, sin, *_head_norms(attention))
            mixed = kernels.attend(qkv, heads, positions, attention.scaling)
            stream.addmm_(mixed.flatten(1), attention.o_proj.weight.T)
            both = linear(kernels.norm(stream, layer.post_attention_layernorm), *to_gate_and_up)
            stream.addmm_(kernels.swiglu(both), layer.mlp.down_proj.weight.T)
            if number in self._taps:
                features[:, self._taps.index(number)] = stream
        if self._taps[-1] == len(target.layers):
            features[:, -1] = kernels.norm(stream, target.decoder.norm)
        return features.flatten(1)
