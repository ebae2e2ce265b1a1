"""The common parts of a layer in a few kernels each, for eager code and its CUDA graphs.

transformers computes a norm in eight kernels and RoPE in ten. Within `fusing`, the modules that are
listed here compute the same from their own weights. Every other module runs its own code.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
import transformers
from jaxtyping import Float
from torch import Tensor, nn

from dflash_jax.target.fp8.modules import Fp8Linear, quantize_rows
from dflash_jax.target.fused import reference
from dflash_jax.target.fused.reference import Norm
from dflash_jax.target.packing.attention import AttentionOptions

# The beginnings of the names of transformers' classes.
_LLAMA_LIKE = "Llama", "Granite", "Mistral", "Mixtral", "Qwen2", "Qwen2Moe", "Qwen3", "Qwen3Moe"
_HYBRIDS = "Qwen3Next", "Qwen3_5", "Qwen3_5Moe"
_PLAIN_NORMS = *_LLAMA_LIKE, "GptOss", "Phi3", "Qwen3VLText", "SmolLM3"
_NORMS_AROUND_ONE = *_HYBRIDS, "Gemma2", "Gemma3"
_MLPS = *_LLAMA_LIKE, *_HYBRIDS, "Qwen3VLText", "SmolLM3"

Forwards = dict[nn.Module, Callable[..., Any]]


def operations(device: torch.device) -> Any:
    """The module with `normed`, `rotate`, `gated` and `gated_in_fp8` for this device."""
    if device.type != "cuda":
        return reference
    from dflash_jax.target.fused import triton

    return triton


def fused_forwards(decoder: nn.Module) -> Forwards:
    """For each module that has one. Attention needs the `documents` of `Target.packing`."""
    found: Forwards = {}
    for module in decoder.modules():
        if _is_one_of(module, _PLAIN_NORMS + _NORMS_AROUND_ONE, "RMSNorm"):
            found[module] = functools.partial(_normed, module)
        elif _is_one_of(module, _MLPS, "MLP") and _has_silu(module):
            found[module] = functools.partial(_mlp, module)
        elif _is_one_of(module, _LLAMA_LIKE, "Attention"):
            found[module] = functools.partial(_attention, module, _window_of(module))
    return found


@contextlib.contextmanager
def fusing(forwards: Forwards) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for module, forward in forwards.items():
            attributes = vars(module)
            if "forward" in attributes:  # accelerate's, in a model that is spread over GPUs
                undo.callback(attributes.__setitem__, "forward", attributes["forward"])
            else:
                undo.callback(attributes.pop, "forward")
            attributes["forward"] = forward
        yield


def _is_one_of(module: nn.Module, families: tuple[str, ...], part: str) -> bool:
    """A model's remote code may use the same names for other things."""
    kind = type(module)
    is_stock = kind.__module__.startswith("transformers.models.")
    return is_stock and kind.__name__.endswith(part) and kind.__name__[: -len(part)] in families


def _has_silu(mlp: Any) -> bool:
    return isinstance(mlp.act_fn, nn.SiLU | transformers.activations.SiLUActivation)


def _window_of(attention: Any) -> int | None:
    if _is_one_of(attention, ("Mistral", "Mixtral"), "Attention"):
        return attention.config.sliding_window
    return getattr(attention, "sliding_window", None)


def _norm_of(module: Any) -> Norm:
    if hasattr(module, "variance_epsilon"):
        return Norm(module.weight, module.variance_epsilon, offset=0.0)
    return Norm(module.weight, module.eps, offset=1.0)


def _normed(module: Any, x: Float[Tensor, "*rows H"]) -> Float[Tensor, "*rows H"]:
    x = x.to(module.weight.device)
    return operations(x.device).normed(x, _norm_of(module))


def _products(x: Float[Tensor, "T H"], *linears: Any) -> list[Float[Tensor, "T _"]]:
    """In fp8 they share one cast of `x`."""
    if not all(isinstance(linear, Fp8Linear) for linear in linears):
        return [linear(x) for linear in linears]
    values, scales = quantize_rows(x)
    return [linear.product(values, scales, x.dtype) for linear in linears]


def _mlp(mlp: Any, x: Float[Tensor, "*rows H"]) -> Float[Tensor, "*rows H"]:
    gate, up = _products(x.flatten(0, -2), mlp.gate_proj, mlp.up_proj)
    run = operations(x.device)
    if isinstance(mlp.down_proj, Fp8Linear):
        values, scales = run.gated_in_fp8(gate, up)
        return mlp.down_proj.product(values, scales, x.dtype).view_as(x)
    return mlp.down_proj(run.gated(gate, up)).view_as(x)


def _attention(
    attention: Any,
    window: int | None,
    hidden_states: Float[Tensor, "1 T H"],
    position_embeddings: tuple[Float[Tensor, "1 T D"], Float[Tensor, "1 T D"]],
    documents: Any,
    **_: Any,
) -> tuple[Float[Tensor, "1 T H"], None]:
    linears = attention.q_proj, attention.k_proj, attention.v_proj
    q, k, v = (
        x.unflatten(1, (-1, attention.head_dim)) for x in _products(hidden_states[0], *linears)
    )
    has_norms = hasattr(attention, "q_norm")
    norms = (_norm_of(attention.q_norm), _norm_of(attention.k_norm)) if has_norms else None
    cos, sin = position_embeddings
    operations(q.device).rotate(q, k, cos[0], sin[0], norms)
    options = AttentionOptions(attention.scaling, window, soft_cap=None, sinks=None)
    mixed = documents.attend(*(x.transpose(0, 1)[None] for x in (q, k, v)), options)
    return attention.o_proj(mixed.flatten(2)), None
