"""Block-sparse attention in plain XLA loops, for CPUs and any device without a kernel.

A scan walks the query tiles; for each, a loop of data-dependent length walks its key tiles.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Int

from dflash_jax.kernels.attention import softmax
from dflash_jax.kernels.products import einsum
from dflash_jax.kernels.ranges import KeyRanges, key_visits

_TILE = 64
_F32 = jnp.float32


def _query_tiles(x: Float[Array, "Q N D"], kv_heads: int) -> Float[Array, "tiles M G q D"]:
    return x.reshape(-1, _TILE, kv_heads, x.shape[1] // kv_heads, x.shape[2]).transpose(
        0, 2, 3, 1, 4
    )


def _queries(x: Float[Array, "tiles M G q D"]) -> Float[Array, "Q N D"]:
    return x.transpose(0, 3, 1, 2, 4).reshape(len(x) * _TILE, -1, x.shape[-1])


def _key_tiles(x: Float[Array, "K M D"]) -> Float[Array, "tiles M k D"]:
    return x.reshape(-1, _TILE, *x.shape[1:]).swapaxes(1, 2)


def _plan(ranges: KeyRanges, keys: int) -> tuple[KeyRanges, Array, Array]:
    visits = key_visits(ranges, keys, _TILE, _TILE)
    tiled = jax.tree.map(lambda x: x.reshape(2, -1, _TILE).swapaxes(0, 1), ranges)
    return tiled, visits.order, visits.total


def _scores(q: Array, k: Array, ranges: KeyRanges, tile: Int[Array, ""], scale: float) -> Array:
    scores = einsum("mgqd,mkd->mgqk", q, k, _F32) * (scale * softmax.LOG2_E)
    return jnp.where(ranges.sees(tile * _TILE + jnp.arange(_TILE)), scores, -jnp.inf)


@functools.partial(jax.jit, static_argnums=4)
def forward(q: Array, k: Array, v: Array, ranges: KeyRanges, scale: float) -> tuple[Array, Array]:
    k_tiles, v_tiles = _key_tiles(k), _key_tiles(v)

    def query_tile(args: Any) -> tuple[Array, Array]:
        rows, (seen, order, count) = args

        def key_tile(i: Array, carry: Any) -> Any:
            weighted, peak, total = carry
            scores = _scores(rows, k_tiles[order[i]], seen, order[i], scale)
            weights, decay, peak, total = softmax.absorb(scores, peak, total)
            update = einsum("mgqk,mkd->mgqd", weights.astype(v.dtype), v_tiles[order[i]], _F32)
            return weighted * decay[..., None] + update, peak, total

        zeros = jnp.zeros(rows.shape, _F32)
        start = zeros, zeros[..., 0] + softmax.LOWEST, zeros[..., 0]
        return softmax.finish(*lax.fori_loop(0, count, key_tile, start))

    out, lse = lax.map(query_tile, (_query_tiles(q, k.shape[1]), _plan(ranges, len(k))))
    return _queries(out).astype(q.dtype), _queries(lse[..., None])[..., 0].T


@functools.partial(jax.jit, static_argnums=4)
def backward(
    q: Array,
    k: Array,
    v: Array,
    ranges: KeyRanges,
    scale: float,
    lse: Array,
    delta: Array,
    d_out: Array,
) -> tuple[Array, Array, Array]:
    k_tiles, v_tiles = _key_tiles(k), _key_tiles(v)

    def query_tile(dkv: Any, args: Any) -> Any:
        (rows, d_rows, row_lse, row_delta), (seen, order, count) = args

        def key_tile(i: Array, carry: Any) -> Any:
            dq, dk, dv = carry
            tile = order[i]
            weights = jnp.exp2(_scores(rows, k_tiles[tile], seen, tile, scale) - row_lse)
            d_weights = einsum("mgqd,mkd->mgqk", d_rows, v_tiles[tile], _F32)
            d_scores = (weights * (d_weights - row_delta) * scale).astype(q.dtype)
            return (
                dq + einsum("mgqk,mkd->mgqd", d_scores, k_tiles[tile], _F32),
                dk.at[tile].add(einsum("mgqk,mgqd->mkd", d_scores, rows, _F32)),
                dv.at[tile].add(einsum("mgqk,mgqd->mkd", weights.astype(q.dtype), d_rows, _F32)),
            )

        dq, dk, dv = lax.fori_loop(0, count, key_tile, (jnp.zeros(rows.shape, _F32), *dkv))
        return (dk, dv), dq

    per_query = (q, d_out, lse.T[..., None], delta.T[..., None])
    tiles = tuple(_query_tiles(x, k.shape[1]) for x in per_query)
    zeros = jnp.zeros(k_tiles.shape, _F32)
    dkv, dq = lax.scan(query_tile, (zeros, zeros), (tiles, _plan(ranges, len(k))))
    dk, dv = (x.swapaxes(1, 2).reshape(k.shape).astype(k.dtype) for x in dkv)
    return _queries(dq).astype(q.dtype), dk, dv
