"""Block-sparse attention: the one front door to its back ends.

A back end is a module with a `forward` and a `backward`, over arrays padded to whole tiles:

    forward(q, k, v, ranges, scale) -> out, lse
    backward(q, k, v, ranges, scale, lse, delta, d_out) -> dq, dk, dv

`lse` is the base-2 logarithm of each query's softmax denominator and `delta` is Σ out·d_out over
the head, both float32 [N, Q].
"""

import functools
import importlib
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike
from jaxtyping import Array, Float

from dflash_jax.errors import UserError
from dflash_jax.kernels.products import einsum
from dflash_jax.kernels.ranges import PADDING, KeyRanges

Backend = Literal["hopper", "triton", "xla"]
Keys = tuple[Float[Array, "T M D"], Float[Array, "A*B M D"]]  # the context's, then the blocks'


def choose_backend(asked: str, device: Any, head_dim: int, dtype: DTypeLike) -> Backend:
    """The back end asked for, or for "auto" the fastest that applies. Never a substitute."""
    backends: tuple[Backend, ...] = ("hopper", "triton", "xla")
    for backend in backends:
        obstacle = _obstacle(backend, device, head_dim, dtype)
        if asked == backend and obstacle:
            raise UserError(f"train.attention={asked} {obstacle}. Use train.attention=auto.")
        if asked in (backend, "auto") and not obstacle:
            return backend
    raise UserError(f"Unknown attention back end {asked!r}.")


def _obstacle(backend: Backend, device: Any, head_dim: int, dtype: DTypeLike) -> str | None:
    if backend == "xla":
        return None
    capability = compute_capability(device)
    if capability < 8:
        return f"needs an NVIDIA GPU of sm80 or later, not {device.device_kind}"
    if backend == "triton":
        return f"takes heads of up to 256, not {head_dim}" if head_dim > 256 else None
    if capability != 9:
        return f"needs a Hopper GPU, not {device.device_kind}"
    if jnp.dtype(dtype) != jnp.bfloat16 or head_dim > 128:
        return f"takes bfloat16 heads of up to 128, not {jnp.dtype(dtype)} heads of {head_dim}"
    if jax.__version_info__ < (0, 11):
        return f"needs jax 0.11 or later, not {jax.__version__}"
    return None


def compute_capability(device: Any) -> float:
    """9.0 for an H100, and 0 for anything but an NVIDIA GPU."""
    try:
        return float(getattr(device, "compute_capability", 0))
    except ValueError:  # AMD names its architectures
        return 0.0


def attention(
    q: Float[Array, "Q N D"],
    k: Keys,
    v: Keys,
    ranges: KeyRanges,
    backend: Backend,
) -> Float[Array, "Q N D"]:
    """softmax(q·k / √D)·v over the keys in `ranges`. A query that sees none gets zeros."""
    queries, _, dim = q.shape
    wide = dim if backend == "xla" else max(64, 1 << (dim - 1).bit_length())

    def join(*parts: Array) -> Array:
        return jnp.concatenate(
            [jnp.pad(x, ((0, -len(x) % PADDING), (0, 0), (0, wide - dim))) for x in parts]
        )

    out = _attention(join(q), join(*k), join(*v), ranges.padded(), dim**-0.5, backend)
    return out[:queries, :, :dim]


def dense_weights(q: Float[Array, "Q N D"], keys: Keys, ranges: KeyRanges) -> Float[Array, "N Q K"]:
    """Attention's weights as a queries × keys matrix. For checks and pictures only."""
    k = jnp.repeat(jnp.concatenate(keys), q.shape[1] // keys[0].shape[1], axis=1)
    scores = einsum("qnd,knd->nqk", q, k) * q.shape[-1] ** -0.5
    return jax.nn.softmax(scores, where=ranges.sees(jnp.arange(len(k))))


def dense_attention(
    q: Float[Array, "Q N D"], keys: Keys, values: Keys, ranges: KeyRanges
) -> Float[Array, "Q N D"]:
    """What `attention` computes, from `dense_weights`."""
    v = jnp.repeat(jnp.concatenate(values), q.shape[1] // values[0].shape[1], axis=1)
    return einsum("nqk,knd->qnd", dense_weights(q, keys, ranges), v)


def _module(backend: Backend) -> Any:
    return importlib.import_module(f"dflash_jax.kernels.attention_{backend}")


@functools.partial(jax.custom_vjp, nondiff_argnums=(4, 5))
def _attention(
    q: Array, k: Array, v: Array, ranges: KeyRanges, scale: float, backend: Backend
) -> Array:
    return _forward(q, k, v, ranges, scale, backend)[0]


def _forward(
    q: Array, k: Array, v: Array, ranges: KeyRanges, scale: float, backend: Backend
) -> tuple[Array, Any]:
    out, lse = _module(backend).forward(q, k, v, ranges, scale)
    return out, (q, k, v, ranges, out, lse)


def _backward(scale: float, backend: Backend, saved: Any, d_out: Array) -> tuple[Any, ...]:
    q, k, v, ranges, out, lse = saved
    delta = (out.astype(jnp.float32) * d_out.astype(jnp.float32)).sum(-1).T
    return *_module(backend).backward(q, k, v, ranges, scale, lse, delta, d_out), None


_attention.defvjp(_forward, _backward)
