"""Block-sparse attention in Pallas Triton, for NVIDIA GPUs from sm80 on.

Three kernels: the output and dq walk the key tiles of a query tile; dk and dv walk the query tiles
of a key tile. Each takes its unmasked tiles in one loop and its edge tiles in a second.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jaxtyping import Array

from dflash_jax.kernels.attention import softmax
from dflash_jax.kernels.products import precision_of
from dflash_jax.kernels.ranges import KeyRanges, Visits, key_visits, query_visits
from dflash_jax.kernels.triton_call import Ref, triton_call

_F32 = jnp.float32


class Tiles(NamedTuple):
    held: int  # rows of the axis that a program owns
    walked: int  # rows of the axis that it loops over


def tiles_for(x: Array) -> Tiles:
    """Tiles that fit the 99 KB of shared memory of sm86, sm89 and sm120.

    The backward kernels hold two tiles and stream two more in two stages, so they need about
    (2·held + 4·walked) rows.
    """
    row_bytes = x.shape[-1] * x.dtype.itemsize
    if row_bytes <= 128:
        return Tiles(64, 64)
    if row_bytes <= 256:
        return Tiles(64, 32)
    return Tiles(32, 16) if row_bytes <= 512 else Tiles(16, 16)


def _dot(a: Array, b: Array) -> Array:
    return jnp.dot(a, b, precision=precision_of(a), preferred_element_type=_F32)


def _walk(visits: Visits, tile: Array, size: int, body: Callable[..., Any], carry: Any) -> Any:
    """Fold `body(first row, masked, carry)` over the tiles that `tile` meets."""

    def step(masked: bool, i: Array, carry: Any) -> Any:
        return body(pl.multiple_of(visits.order[tile, i] * size, size), masked, carry)

    unmasked = visits.unmasked[tile]
    carry = lax.fori_loop(0, unmasked, functools.partial(step, False), carry)
    return lax.fori_loop(unmasked, visits.total[tile], functools.partial(step, True), carry)


def _visible(ranges: KeyRanges, rows: Any, first_key: Array, count: int, key_axis: int) -> Array:
    part = (first_key >= ranges.context).astype(jnp.int32)
    keys = jnp.expand_dims(first_key + jnp.arange(count), 1 - key_axis)
    start, stop = (jnp.expand_dims(x[part, rows], key_axis) for x in (ranges.start, ranges.stop))
    return (start <= keys) & (keys < stop)


def _query_program(tiles: Tiles, q_ref: Ref, k_ref: Ref) -> tuple[Array, Any, Array, Array]:
    """This program's query tile, its rows, its head and its key/value head. Long rows go first."""
    head = pl.program_id(0) % q_ref.shape[1]
    tile = q_ref.shape[0] // tiles.held - 1 - pl.program_id(0) // q_ref.shape[1]
    group = q_ref.shape[1] // k_ref.shape[1]
    return tile, pl.ds(tile * tiles.held, tiles.held), head, head // group


def _forward_kernel(tiles: Tiles, scale: float, *refs: Ref) -> None:
    q_ref, k_ref, v_ref, ranges, visits, out_ref, lse_ref = refs
    tile, rows, head, kv_head = _query_program(tiles, q_ref, k_ref)
    q = q_ref[rows, head, :]

    def key_tile(first: Array, masked: bool, carry: Any) -> Any:
        weighted, peak, total = carry
        keys = pl.ds(first, tiles.walked)
        scores = _dot(q, k_ref[keys, kv_head, :].T) * (scale * softmax.LOG2_E)
        if masked:
            visible = _visible(ranges, rows, first, tiles.walked, key_axis=1)
            scores = jnp.where(visible, scores, -jnp.inf)
        weights, decay, peak, total = softmax.absorb(scores, peak, total)
        update = _dot(weights.astype(q.dtype), v_ref[keys, kv_head, :])
        return weighted * decay[:, None] + update, peak, total

    zeros = jnp.zeros(tiles.held, _F32)
    start = jnp.zeros(q.shape, _F32), zeros + softmax.LOWEST, zeros
    out, lse = softmax.finish(*_walk(visits, tile, tiles.walked, key_tile, start))
    out_ref[rows, head, :] = out.astype(q.dtype)
    lse_ref[head, rows] = lse


def _dq_kernel(tiles: Tiles, scale: float, *refs: Ref) -> None:
    q_ref, k_ref, v_ref, ranges, visits, lse_ref, delta_ref, d_out_ref, dq_ref = refs
    tile, rows, head, kv_head = _query_program(tiles, q_ref, k_ref)
    q, d_out = q_ref[rows, head, :], d_out_ref[rows, head, :]
    lse, delta = lse_ref[head, rows][:, None], delta_ref[head, rows][:, None]

    def key_tile(first: Array, masked: bool, dq: Array) -> Array:
        keys = pl.ds(first, tiles.walked)
        k = k_ref[keys, kv_head, :]
        weights = jnp.exp2(_dot(q, k.T) * (scale * softmax.LOG2_E) - lse)
        if masked:
            visible = _visible(ranges, rows, first, tiles.walked, key_axis=1)
            weights = jnp.where(visible, weights, 0.0)
        d_scores = weights * (_dot(d_out, v_ref[keys, kv_head, :].T) - delta)
        return dq + _dot(d_scores.astype(q.dtype), k)

    dq = _walk(visits, tile, tiles.walked, key_tile, jnp.zeros(q.shape, _F32))
    dq_ref[rows, head, :] = (dq * scale).astype(q.dtype)


def _dkv_kernel(tiles: Tiles, scale: float, *refs: Ref) -> None:
    q_ref, k_ref, v_ref, ranges, visits, lse_ref, delta_ref, d_out_ref, dk_ref, dv_ref = refs
    tile, kv_head = pl.program_id(0) // k_ref.shape[1], pl.program_id(0) % k_ref.shape[1]
    group = q_ref.shape[1] // k_ref.shape[1]
    keys = pl.ds(tile * tiles.held, tiles.held)
    k, v = k_ref[keys, kv_head, :], v_ref[keys, kv_head, :]

    def query_tile(head: Array, first: Array, masked: bool, carry: Any) -> Any:
        dk, dv = carry
        rows = pl.ds(first, tiles.walked)
        q, d_out = q_ref[rows, head, :], d_out_ref[rows, head, :]
        weights = jnp.exp2(_dot(k, q.T) * (scale * softmax.LOG2_E) - lse_ref[head, rows][None])
        if masked:
            visible = _visible(ranges, rows, tile * tiles.held, tiles.held, key_axis=0)
            weights = jnp.where(visible, weights, 0.0)
        d_scores = weights * (_dot(v, d_out.T) - delta_ref[head, rows][None])
        return dk + _dot(d_scores.astype(k.dtype), q), dv + _dot(weights.astype(k.dtype), d_out)

    def query_head(i: Array, carry: Any) -> Any:
        body = functools.partial(query_tile, kv_head * group + i)
        return _walk(visits, tile, tiles.walked, body, carry)

    dk, dv = lax.fori_loop(0, group, query_head, (jnp.zeros(k.shape, _F32),) * 2)
    dk_ref[keys, kv_head, :] = (dk * scale).astype(k.dtype)
    dv_ref[keys, kv_head, :] = dv.astype(k.dtype)


def _launch(kernel: Callable[..., None], scale: float, outputs: list[Any], *args: Any) -> Any:
    """One program for each tile and head of the first output."""
    tiles = tiles_for(outputs[0])
    rows, heads, dim = outputs[0].shape
    stages = 1 if dim * outputs[0].dtype.itemsize > 512 else 2
    body, grid = functools.partial(kernel, tiles, scale), (rows // tiles.held * heads,)
    return triton_call(body, f"attention{kernel.__name__}", outputs, grid, stages=stages)(*args)


@functools.partial(jax.jit, static_argnums=4)
def forward(q: Array, k: Array, v: Array, ranges: KeyRanges, scale: float) -> tuple[Array, Array]:
    visits = key_visits(ranges, len(k), *tiles_for(q))
    lse = jax.ShapeDtypeStruct((q.shape[1], len(q)), _F32)
    return _launch(_forward_kernel, scale, [q, lse], q, k, v, ranges, visits)


@functools.partial(jax.jit, static_argnums=4)
def backward(
    q: Array, k: Array, v: Array, ranges: KeyRanges, scale: float, *saved: Array
) -> tuple[Array, Array, Array]:
    held, walked = tiles_for(q)
    by_query = key_visits(ranges, len(k), held, walked)
    by_key = query_visits(ranges, len(k), walked, held)
    (dq,) = _launch(_dq_kernel, scale, [q], q, k, v, ranges, by_query, *saved)
    dk, dv = _launch(_dkv_kernel, scale, [k, v], q, k, v, ranges, by_key, *saved)
    return dq, dk, dv
