"""The DFlash drafter: Qwen3 layers whose queries are blocks and whose context is the target's.

Axis letters are listed in `kernels/layout.py`.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from flax import nnx
from jaxtyping import Array, ArrayLike, Float, Int

from dflash_jax.drafter.layers import MLP, Linear, RMSNorm
from dflash_jax.drafter.rope import frequencies
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.errors import UserError
from dflash_jax.kernels.attention import Backend, attention
from dflash_jax.kernels.layout import BlockLayout
from dflash_jax.kernels.rowwise import Rotation


class MaskedBlocks(NamedTuple):
    """Blocks that are an anchor followed by copies of one mask row, with that row stored once."""

    rows: Float[Array, "A+1 H"]  # the anchors, then the mask


Blocks = Float[Array, "A B H"] | MaskedBlocks


def _each_slot(function: Callable[[Array], Array], blocks: Blocks, size: int) -> Array:
    """A row-wise function of every slot, computed once for slots that are known to be equal."""
    if not isinstance(blocks, MaskedBlocks):
        return function(blocks)
    rows = function(blocks.rows)
    wide = rows.astype(jnp.float32)  # so that the mask's gradient is summed in float32
    is_anchor = jnp.arange(size)[:, None] == 0
    return jnp.where(is_anchor, wide[:-1, None], wide[-1]).astype(rows.dtype)


class Context(NamedTuple):
    """What all layers share."""

    states: Float[Array, "T H"]
    rotation: Rotation  # at the context's positions
    block_rotation: Rotation  # at each block's


class Attention(nnx.Module):
    def __init__(self, spec: DrafterSpec, rngs: nnx.Rngs) -> None:
        linear = functools.partial(Linear, rngs=rngs, bias=spec.attention_bias)
        self.q_proj = linear(spec.hidden_size, spec.heads * spec.head_dim)
        self.k_proj = linear(spec.hidden_size, spec.kv_heads * spec.head_dim)
        self.v_proj = linear(spec.hidden_size, spec.kv_heads * spec.head_dim)
        self.o_proj = linear(spec.heads * spec.head_dim, spec.hidden_size)
        self.q_norm = RMSNorm(spec.head_dim, spec.norm_eps)
        self.k_norm = RMSNorm(spec.head_dim, spec.norm_eps)
        self.head_dim = spec.head_dim
        self.observer: Callable[..., None] | None = None  # is shown queries, keys and their ranges

    def __call__(
        self, x: Blocks, context: Context, layout: BlockLayout, first_slot: int, backend: Backend
    ) -> Float[Array, "A slots H"]:
        def heads(y: Array) -> Array:
            return y.reshape(*y.shape[:-1], -1, self.head_dim)

        def rows(y: Array) -> Array:
            return y.reshape(-1, *y.shape[-2:])

        def every_slot(projection: Linear) -> Array:
            return heads(_each_slot(projection, x, layout.block_size))

        if isinstance(x, MaskedBlocks):
            q = every_slot(self.q_proj)[:, first_slot:]
        else:
            q = heads(self.q_proj(x[:, first_slot:]))
        query_rotation = Rotation(*(part[:, first_slot:] for part in context.block_rotation))
        q = self.q_norm.rotated(q, query_rotation, backend)
        k = (
            self.k_norm.rotated(heads(self.k_proj(context.states)), context.rotation, backend),
            rows(self.k_norm.rotated(every_slot(self.k_proj), context.block_rotation, backend)),
        )
        v = heads(self.v_proj(context.states)), rows(every_slot(self.v_proj))
        ranges = layout._ranges(first_slot)
        if self.observer:
            self.observer(rows(q), k, ranges)
        out = attention(rows(q), k, v, ranges, backend)
        return self.o_proj(out.reshape(*q.shape[:2], -1))


class Layer(nnx.Module):
    def __init__(self, spec: DrafterSpec, rngs: nnx.Rngs) -> None:
        self.input_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.self_attn = Attention(spec, rngs)
        self.post_attention_layernorm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.mlp = MLP(spec.hidden_size, spec.intermediate_size, rngs)
        self.attention_conv = nnx.data(spec.variant.wrapper(spec, rngs))
        self.mlp_conv = nnx.data(spec.variant.wrapper(spec, rngs))

    def __call__(
        self,
        x: Blocks,
        update: Float[Array, "A B H"] | None,
        context: Context,
        layout: BlockLayout,
        first_slot: int,
        backend: Backend,
    ) -> tuple[Float[Array, "A slots H"], Float[Array, "A slots H"]]:
        """The residual stream comes and goes as two terms, x + update.

        Slots before `first_slot` serve as keys and values, and get no output.
        """

        def attend(y: Blocks) -> Array:
            return self.self_attn(y, context, layout, first_slot, backend)

        normed: Blocks
        if isinstance(x, MaskedBlocks):
            normed = MaskedBlocks(self.input_layernorm(x.rows, None, backend)[1])
            x = _each_slot(lambda rows: rows, x, layout.block_size)
        else:
            x, normed = self.input_layernorm(x, update, backend)
        attended = self.attention_conv(attend, normed) if self.attention_conv else attend(normed)
        x, normed = self.post_attention_layernorm(x[:, first_slot:], attended, backend)
        return x, self.mlp_conv(self.mlp, normed) if self.mlp_conv else self.mlp(normed)


class Drafter(nnx.Module):
    """A DFlash drafter. The embedding and the head are the target's and are not part of it."""

    def __init__(self, spec: DrafterSpec, rngs: nnx.Rngs) -> None:
        self.spec = spec
        self.fc = Linear(spec.feature_size, spec.hidden_size, rngs)
        self.hidden_norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        self.layers = nnx.List([Layer(spec, rngs) for _ in spec.windows])
        self.norm = RMSNorm(spec.hidden_size, spec.norm_eps)
        for name, module in spec.variant.heads(spec, rngs).items():
            setattr(self, name, module)

    def __call__(
        self,
        features: Float[Array, "T F"],
        positions: Int[Array, " T"],
        anchors: Int[Array, " A"],
        blocks: Blocks,
        *,
        first_slot: int = 0,
        backend: Backend = "xla",
        remat: bool = False,
    ) -> Float[Array, "A slots H"]:
        """Final-normed states from `first_slot` on. `positions` restart in each document."""
        spec = self.spec
        block_positions = positions.at[anchors].get(mode="clip")[:, None]
        rope = frequencies(spec.head_dim, spec.rope_theta, spec.rope_scaling)
        context = Context(
            self.hidden_norm(self.fc(features), None, backend)[1],
            Rotation.at(positions, *rope),
            Rotation.at(block_positions + jnp.arange(spec.block_size), *rope),
        )
        # A convolution mixes neighbouring slots, so then none may be shared or left out.
        rowwise = self.layers[0].attention_conv is None
        x = blocks if rowwise else _each_slot(lambda rows: rows, blocks, spec.block_size)
        update = None
        for layer, window in zip(self.layers, spec.windows, strict=True):
            layout = BlockLayout._of_pack(anchors, positions, spec.block_size, window, spec.causal)
            skip = first_slot if rowwise and layer is self.layers[-1] else 0
            run = functools.partial(Layer.__call__, first_slot=skip, backend=backend)
            x, update = (jax.checkpoint(run) if remat else run)(layer, x, update, context, layout)
        assert not isinstance(x, MaskedBlocks)
        return self.norm(x, update, backend)[1][:, first_slot - skip :]

    def draft_block(
        self, features: Float[ArrayLike, "T F"], block: Float[ArrayLike, "B H"]
    ) -> Float[Array, "B H"]:
        """Final-normed states of one block that follows a context.

        Args:
            features: the target's tapped states of tokens 0 to T - 1, concatenated.
            block: the embeddings at positions T and up: the anchor's, then the mask token's.
        """
        dtype, spec = self.fc.weight.dtype, self.spec
        features, block = jnp.asarray(features, dtype), jnp.asarray(block, dtype)
        if features.ndim != 2 or features.shape[1] != spec.feature_size:
            raise UserError(
                f"features must be [tokens, {spec.feature_size}], not {features.shape}."
            )
        if block.shape != (spec.block_size, spec.hidden_size):
            raise UserError(
                f"block must be [{spec.block_size}, {spec.hidden_size}], not {block.shape}."
            )
        # Padding to a power of two lets a growing context reuse a few compiled programs.
        tokens = len(features)
        padded = jnp.pad(features, ((0, max(128, 1 << tokens.bit_length()) - tokens), (0, 0)))
        return _draft_block(self, padded, jnp.array([tokens]), block)


@jax.jit
def _draft_block(drafter: Drafter, features: Array, anchor: Array, block: Array) -> Array:
    return drafter(features, jnp.arange(len(features)), anchor, block[None])[0]
