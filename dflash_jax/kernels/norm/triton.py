"""The fused norms of `reference.py`, in Pallas Triton.

With x̂ = x·r, r = (mean(x²) + ε)^-½ and y = x̂·w, the norm's gradients are
dx = r·(dy·w - x̂·mean(dy·w·x̂)) and dw = Σ_rows dy·x̂.
"""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array, Float

from dflash_jax.kernels.norm import Rotation, reference
from dflash_jax.kernels.triton_call import Ref, pieces_of, triton_call

_F32 = jnp.float32
_Shape = jax.ShapeDtypeStruct
_TILE = 4096  # values that a program takes at once, unless one row has more
_SUMMED_ROWS = 16  # by a program of the backward pass, for the weight's gradient


def add_norm(
    x: Float[Array, "*rows H"],
    update: Float[Array, "*rows H"] | None,
    weight: Float[Array, " H"],
    eps: float,
) -> tuple[Float[Array, "*rows H"], Float[Array, "*rows H"]]:
    rows, updates = jax.tree.map(lambda a: a.reshape(-1, a.shape[-1]), (x, update))
    total, normed = _add_norm_rows(rows, updates, weight, eps)
    return total.reshape(x.shape), normed.reshape(x.shape)


def norm_rotate(
    x: Float[Array, "*rows heads D"], weight: Float[Array, " D"], rotation: Rotation, eps: float
) -> Float[Array, "*rows heads D"]:
    dim = x.shape[-1]
    if dim.bit_count() != 1:  # Triton's tiles are powers of two
        return reference.norm_rotate(x, weight, rotation, eps)
    cos, sin = (part.reshape(-1, dim // 2) for part in rotation)
    return _norm_rotate_rows(x.reshape(-1, dim), weight, cos, sin, eps).reshape(x.shape)


def _load(ref: Ref, rows: Any, pieces: list[Any]) -> list[Array]:
    return [ref[rows, piece].astype(_F32) for piece in pieces]


def _mean(parts: list[Array]) -> Array:
    size = sum(part.shape[-1] for part in parts)
    return sum(part.sum(-1, keepdims=True) for part in parts) / size  # type: ignore[return-value]


def _unit(parts: list[Array], eps: float) -> tuple[list[Array], Array]:
    scale = lax.rsqrt(_mean([part * part for part in parts]) + eps)
    return [part * scale for part in parts], scale


def _norm_gradients(
    x: list[Array], dy: list[Array], weight: list[Array], eps: float
) -> tuple[list[Array], list[Array]]:
    unit, scale = _unit(x, eps)
    d_unit = [d * w for d, w in zip(dy, weight, strict=True)]
    along = _mean([d * u for d, u in zip(d_unit, unit, strict=True)])
    dx = [scale * (d - u * along) for d, u in zip(d_unit, unit, strict=True)]
    return dx, [(d * u).sum(0) for d, u in zip(dy, unit, strict=True)]


def _weights(ref: Ref, pieces: list[Any]) -> list[Array]:
    return [ref[piece].astype(_F32)[None] for piece in pieces]


def _rows_at_once(x: Array) -> int:
    wanted = max(_TILE // x.shape[1], 1)
    return math.gcd(len(x), _SUMMED_ROWS, 1 << (wanted.bit_length() - 1))


def _warps(width: int) -> int:
    return 8 if width >= 4096 else 4


@functools.partial(jax.custom_vjp, nondiff_argnums=(3,))
def _add_norm_rows(
    x: Array, update: Array | None, weight: Array, eps: float
) -> tuple[Array, Array]:
    return _add_norm(x, update, weight, eps)


@functools.partial(jax.jit, static_argnums=3)
def _add_norm(x: Array, update: Array | None, weight: Array, eps: float) -> tuple[Array, Array]:
    pieces, rows = pieces_of(x.shape[1]), _rows_at_once(x)

    def kernel(terms: list[Ref], weight_ref: Ref, normed_ref: Ref, *total_ref: Ref) -> None:
        row = pl.ds(pl.program_id(0) * rows, rows)
        total = [functools.reduce(jnp.add, [ref[row, piece] for ref in terms]) for piece in pieces]
        unit, _ = _unit([part.astype(_F32) for part in total], eps)
        for piece, part, u, w in zip(
            pieces, total, unit, _weights(weight_ref, pieces), strict=True
        ):
            normed_ref[row, piece] = (u * w).astype(x.dtype)
            for ref in total_ref:
                ref[row, piece] = part

    terms = [x] if update is None else [x, update]
    call = triton_call(kernel, "add_norm", [x] * len(terms), (len(x) // rows,), _warps(x.shape[1]))
    normed, *total = call(terms, weight)
    return total[0] if total else x, normed


def _add_norm_forward(x: Array, update: Array | None, weight: Array, eps: float) -> Any:
    total, normed = _add_norm(x, update, weight, eps)
    return (total, normed), (total, weight, None if update is None else ())


@functools.partial(jax.jit, static_argnums=0)
def _add_norm_backward(eps: float, saved: Any, cotangents: tuple[Array, Array]) -> Any:
    x, weight, has_update = saved
    pieces, rows, each = pieces_of(x.shape[1]), _rows_at_once(x), math.gcd(len(x), _SUMMED_ROWS)

    def kernel(
        x_ref: Ref, w_ref: Ref, d_total: Ref, d_normed: Ref, dx_ref: Ref, dw_ref: Ref
    ) -> None:
        program, weights = pl.program_id(0), _weights(w_ref, pieces)

        def some_rows(i: Array, sums: list[Array]) -> list[Array]:
            row = pl.ds(program * each + i * rows, rows)
            passed = _load(d_total, row, pieces)
            dx, dw = _norm_gradients(
                _load(x_ref, row, pieces), _load(d_normed, row, pieces), weights, eps
            )
            for piece, a, b in zip(pieces, dx, passed, strict=True):
                dx_ref[row, piece] = (a + b).astype(x.dtype)
            return [a + b for a, b in zip(sums, dw, strict=True)]

        nothing = [jnp.zeros(piece.size, _F32) for piece in pieces]
        sums = lax.fori_loop(0, each // rows, some_rows, nothing)
        for piece, total in zip(pieces, sums, strict=True):
            dw_ref[program, piece] = total

    programs = len(x) // each
    outputs = [x, _Shape((programs, x.shape[1]), _F32)]
    call = triton_call(kernel, "add_norm_backward", outputs, (programs,), _warps(x.shape[1]))
    dx, dw = call(x, weight, *cotangents)
    return dx, None if has_update is None else dx, dw.sum(0).astype(weight.dtype)


_add_norm_rows.defvjp(_add_norm_forward, _add_norm_backward)


def _head_tiles(x: Array) -> tuple[int, list[Any]]:
    """The heads that one program takes, and the two halves of a head."""
    half = x.shape[1] // 2
    return math.gcd(len(x), 2048 // half), [pl.ds(0, half), pl.ds(half, half)]


def _angles(cos_ref: Ref, sin_ref: Ref, heads: int, each: int) -> tuple[Array, Array]:
    rows = lax.div(pl.program_id(0) * each + jnp.arange(each), heads)
    index = rows[:, None], jnp.arange(cos_ref.shape[1])[None]
    return cos_ref[index], sin_ref[index]


@functools.partial(jax.custom_vjp, nondiff_argnums=(4,))
def _norm_rotate_rows(x: Array, weight: Array, cos: Array, sin: Array, eps: float) -> Array:
    """`x` has one row for each head, and `cos` and `sin` one for each position."""
    return _norm_rotate(x, weight, cos, sin, eps)


@functools.partial(jax.jit, static_argnums=4)
def _norm_rotate(x: Array, weight: Array, cos: Array, sin: Array, eps: float) -> Array:
    (each, halves), heads = _head_tiles(x), len(x) // len(cos)

    def kernel(x_ref: Ref, w_ref: Ref, cos_ref: Ref, sin_ref: Ref, out_ref: Ref) -> None:
        rows = pl.ds(pl.program_id(0) * each, each)
        unit, _ = _unit(_load(x_ref, rows, halves), eps)
        a, b = (u * w for u, w in zip(unit, _weights(w_ref, halves), strict=True))
        c, s = _angles(cos_ref, sin_ref, heads, each)
        out_ref[rows, halves[0]] = (a * c - b * s).astype(x.dtype)
        out_ref[rows, halves[1]] = (b * c + a * s).astype(x.dtype)

    return triton_call(kernel, "norm_rotate", x, (len(x) // each,))(x, weight, cos, sin)


def _norm_rotate_forward(x: Array, weight: Array, cos: Array, sin: Array, eps: float) -> Any:
    return _norm_rotate(x, weight, cos, sin, eps), (x, weight, cos, sin)


@functools.partial(jax.jit, static_argnums=0)
def _norm_rotate_backward(eps: float, saved: Any, d_out: Array) -> Any:
    x, weight, cos, _ = saved
    (each, halves), heads = _head_tiles(x), len(x) // len(cos)

    def kernel(*refs: Ref) -> None:
        x_ref, w_ref, cos_ref, sin_ref, d_ref, dx_ref, dw_ref = refs
        rows = pl.ds(pl.program_id(0) * each, each)
        a, b = _load(d_ref, rows, halves)
        c, s = _angles(cos_ref, sin_ref, heads, each)
        turned_back = [a * c + b * s, b * c - a * s]
        dx, dw = _norm_gradients(
            _load(x_ref, rows, halves), turned_back, _weights(w_ref, halves), eps
        )
        for half, x_part, w_part in zip(halves, dx, dw, strict=True):
            dx_ref[rows, half] = x_part.astype(x.dtype)
            dw_ref[pl.program_id(0), half] = w_part

    programs = len(x) // each
    outputs = [x, _Shape((programs, x.shape[1]), _F32)]
    dx, dw = triton_call(kernel, "norm_rotate_backward", outputs, (programs,))(*saved, d_out)
    return dx, dw.sum(0).astype(weight.dtype), None, None


_norm_rotate_rows.defvjp(_norm_rotate_forward, _norm_rotate_backward)
