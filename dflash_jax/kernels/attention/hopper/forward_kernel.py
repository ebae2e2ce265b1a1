"""The forward attention kernel for Hopper.

A program takes 128 queries of one head, 64 for each computing warpgroup. Each starts the scores of
key tile i together with the values of tile i - 1, so that its softmax runs beside a product.
The two take turns to start theirs, so that one's softmax runs beside the other's products.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu
from jaxtyping import Array

from dflash_jax.kernels import mosaic
from dflash_jax.kernels.attention import softmax
from dflash_jax.kernels.attention.hopper.parts import KEYS, STAGES, hide
from dflash_jax.kernels.mosaic import MATRIX, ROWS, Ref, div, rem, spread
from dflash_jax.kernels.ranges import KeyRanges, key_visits

_CACHED_KEYS = 16384  # up to here the keys and values of all heads stay in the L2 cache


class _Ring(NamedTuple):
    """Stages of shared memory that the loader fills and both computing warpgroups release."""

    tiles: Ref
    full: Ref
    free: Ref


class _Scratch(NamedTuple):
    q: Ref  # also stages the output
    q_full: Ref
    lse: Ref
    k: _Ring
    v: _Ring
    turn: Ref


def _kernel(scale: float, program: Array, warpgroup: Array, *refs: Ref) -> None:
    q_ref, k_ref, v_ref, ranges, visits, out_ref, lse_ref, shared = refs
    tiles, heads = q_ref.shape[0] // (2 * ROWS), q_ref.shape[1]
    group = heads // k_ref.shape[1]
    # Late queries see the most keys and go first. With many keys, one key/value head at a time.
    together = heads if k_ref.shape[0] <= _CACHED_KEYS else group
    head = div(program, tiles * together) * together + rem(program, together)
    tile = tiles - 1 - rem(div(program, together), tiles)
    total = jnp.maximum(visits.total[tile], 1)  # a tile of padding takes one wholly masked step

    @pl.when(warpgroup == mosaic.LOADER)
    def _load() -> None:
        plgpu.set_max_registers(mosaic.LOADER_REGISTERS, action="decrease")

        @pl.loop(0, total)
        def _(i: Array) -> None:
            stage, keys = rem(i, STAGES), pl.ds(visits.order[tile, i] * KEYS, KEYS)
            for ref, ring in ((k_ref, shared.k), (v_ref, shared.v)):
                pl.when(i >= STAGES)(functools.partial(plgpu.barrier_wait, ring.free.at[stage]))
                source = ref.at[keys, div(head, group)]
                plgpu.copy_gmem_to_smem(source, ring.tiles.at[stage], ring.full.at[stage])

    @pl.when(warpgroup < mosaic.LOADER)
    def _compute() -> None:
        plgpu.set_max_registers(mosaic.COMPUTE_REGISTERS, action="increase")
        first = (2 * tile + warpgroup) * ROWS
        rows, q, lse = pl.ds(first, ROWS), shared.q.at[warpgroup], shared.lse.at[warpgroup]
        plgpu.copy_gmem_to_smem(q_ref.at[rows, head], q, shared.q_full.at[warpgroup])
        unmasked = visits.unmasked[tile]
        plgpu.barrier_wait(shared.q_full.at[warpgroup])

        def mask(scores: Array, i: Array) -> Array:
            return hide(scores, ranges, first, visits.order[tile, i] * KEYS, key_axis=1)

        q[...], lse[...] = _attend(shared, warpgroup, unmasked, total, mask, scale)
        plgpu.commit_smem()
        plgpu.copy_smem_to_gmem(q, out_ref.at[rows, head])
        plgpu.copy_smem_to_gmem(lse, lse_ref.at[head, rows])
        plgpu.wait_smem_to_gmem(0, wait_read_only=True)


def _attend(
    shared: _Scratch, warpgroup: Array, unmasked: Array, total: Array, mask: Any, scale: float
) -> tuple[Array, Array]:
    """One warpgroup's walk over its key tiles: its output and `lse`."""
    q, k, v = shared.q.at[warpgroup], shared.k, shared.v
    shape, factor = q.shape, scale * softmax.LOG2_E

    def start_scores(scores: Ref, stage: Any) -> None:
        plgpu.barrier_wait(k.full.at[stage])
        plgpu.barrier_wait(shared.turn.at[warpgroup])
        plgpu.wgmma(scores, q, mosaic.transposed(k.tiles.at[stage]))

    def pass_turn() -> None:
        plgpu.barrier_arrive(shared.turn.at[1 - warpgroup])

    def absorb(scores: Array, peak: Array, mass: Array) -> tuple[Array, Array, Array, Array]:
        new_peak = jnp.maximum(peak, scores.max(axis=1) * factor)
        weights = jnp.exp2(scores * factor - spread(new_peak, scores.shape, 0))
        decay = jnp.exp2(peak - new_peak)
        return weights, decay, new_peak, mass * decay + weights.sum(axis=1)

    def first_scores(scores: Ref) -> Array:
        start_scores(scores, 0)
        pass_turn()
        return scores[...]

    def step(masked: bool, i: Array, carry: Any) -> Any:
        out, weights, peak, mass = carry
        stage, previous = rem(i, STAGES), rem(i - 1, STAGES)

        def overlapped(scores_acc: Ref, out_acc: Ref) -> Any:
            out_acc[...] = out
            plgpu.barrier_wait(v.full.at[previous])
            start_scores(scores_acc, stage)
            plgpu.wgmma(out_acc, weights, v.tiles.at[previous])
            pass_turn()
            scores = plgpu.wgmma_accumulator_load(scores_acc, wait_n=1)
            plgpu.barrier_arrive(k.free.at[stage])
            return absorb(mask(scores, i) if masked else scores, peak, mass), out_acc[...]

        accumulators = mosaic.accumulator(KEYS), mosaic.accumulator(shape[1])
        (new_weights, decay, *running), summed = pl.run_scoped(overlapped, *accumulators)
        plgpu.barrier_arrive(v.free.at[previous])
        return summed * spread(decay, shape, 0), new_weights.astype(q.dtype), *running

    def filled(size: tuple[int, ...], value: float, layout: Any) -> Array:
        return plgpu.layout_cast(jnp.full(size, value, jnp.float32), layout)

    pl.when(warpgroup == 1)(pass_turn)
    scores = pl.run_scoped(first_scores, mosaic.accumulator(KEYS))
    plgpu.barrier_arrive(k.free.at[0])
    nothing = (filled((ROWS,), value, MATRIX.reduce(1)) for value in (softmax.LOWEST, 0))
    weights, _, peak, mass = absorb(mask(scores, 0), *nothing)

    carry = filled(shape, 0, MATRIX), weights.astype(q.dtype), peak, mass
    carry = lax.fori_loop(1, unmasked, functools.partial(step, False), carry)
    carry = lax.fori_loop(jnp.maximum(unmasked, 1), total, functools.partial(step, True), carry)
    out, weights, peak, mass = carry

    last = rem(total - 1, STAGES)
    plgpu.barrier_wait(v.full.at[last])
    out = pl.run_state(lambda acc: plgpu.wgmma(acc, weights, v.tiles.at[last]))(plgpu.ACC.init(out))
    mass = jnp.maximum(mass, softmax.TINY)
    return (out * spread(1 / mass, shape, 0)).astype(q.dtype), peak + jnp.log(mass) * softmax.LOG2_E


@functools.partial(jax.jit, static_argnums=4)
def forward(q: Array, k: Array, v: Array, ranges: KeyRanges, scale: float) -> tuple[Array, Array]:
    queries, heads, dim = q.shape
    tiles = mosaic.operand((STAGES, KEYS, dim), q.dtype)
    ring = _Ring(tiles, mosaic.barriers(STAGES), mosaic.barriers(STAGES, arrivals=2))
    scratch = _Scratch(
        q=mosaic.operand((2, ROWS, dim), q.dtype),
        q_full=mosaic.barriers(2),
        lse=plgpu.SMEM((2, ROWS), jnp.float32),
        k=ring,
        v=ring,
        turn=mosaic.barriers(2),
    )
    outputs = [q, jax.ShapeDtypeStruct((heads, queries), jnp.float32)]
    kernel, programs = functools.partial(_kernel, scale), queries // (2 * ROWS) * heads
    call = mosaic.launch(kernel, "attention_forward", outputs, scratch, programs)
    return call(q, k, v, ranges, key_visits(ranges, len(k), 2 * ROWS, KEYS))
