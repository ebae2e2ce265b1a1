"""Looking at one pack of one step of a run: its tokens, its masks, and where a drafter looks."""

import dataclasses
import itertools
import os
from typing import Any

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from dflash_jax.config.schema import Config
from dflash_jax.config.stored import read_held_out
from dflash_jax.data.corpus import Corpus
from dflash_jax.data.echo import uses
from dflash_jax.data.packs import Pack, PackStream
from dflash_jax.data.store import TokenStore
from dflash_jax.drafter.weights import build_drafter
from dflash_jax.errors import UserError
from dflash_jax.features.extractors import Bucketed
from dflash_jax.features.handoff import to_numpy
from dflash_jax.formats.load import read_drafter
from dflash_jax.kernels.attention.reference import dense_weights
from dflash_jax.kernels.backends import load_kernels
from dflash_jax.kernels.layout import BlockLayout
from dflash_jax.plots.attention import plot_weights
from dflash_jax.run.decisions import Decisions
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.recorded import kept_out_of
from dflash_jax.runtime.isolation import library_defaults
from dflash_jax.target.info import TargetInfo, target_of
from dflash_jax.target.load import Target
from dflash_jax.training.step import pack_anchors


@dataclasses.dataclass(frozen=True, repr=False)
class StepView:
    """One pack as a step saw it.

    Attributes:
        layouts: the mask of each drafter layer, without the anchors that only pad.
        tokens: the text of each token of the pack.
    """

    layouts: list[BlockLayout]
    tokens: list[str]
    _run: RunFolder
    _info: TargetInfo
    _pack: Pack

    def __repr__(self) -> str:
        return f"StepView({len(self._pack.documents)} documents, {self.layouts[0]!r})"

    @library_defaults()
    def attention(self, block: int = 0) -> Float[np.ndarray, "layers heads B keys"]:
        """The run's best drafter's attention weights: on the block's document, then on itself.

        The target is loaded, and run on the CPU up to the block's anchor.
        """
        span, (spec, weights, _) = self._span(block), read_drafter(str(self._run.path))
        info = dataclasses.replace(self._info, in_fp8=False)
        target = Target.load(info, [], self._run.stored_config().target.dtype or "fp32")
        tokens, positions = self._pack.tokens[span], self._pack.positions[span]
        features = to_numpy(Bucketed(target, spec.target_layers).features(self._pack)[span])
        ids = [int(tokens[-1])] + [spec.mask_token_id] * (spec.block_size - 1)
        embedded = jnp.asarray(to_numpy(target.embedding[ids]), jnp.float32) * spec.embedding_scale
        plain, found = load_kernels("xla"), []

        def recorded(q: Any, keys: Any, values: Any, ranges: Any) -> Any:
            found.append(dense_weights(q, keys, ranges))
            return plain.attention(q, keys, values, ranges)

        wide = {name: jnp.asarray(weight, jnp.float32) for name, weight in weights.items()}
        drafter = build_drafter(spec, wide, dataclasses.replace(plain, attention=recorded))
        anchor = jnp.array([len(tokens) - 1])
        drafter(jnp.asarray(features, jnp.float32), jnp.asarray(positions), anchor, embedded[None])
        return np.delete(np.stack(found), len(tokens) - 1, axis=-1)  # the anchor is no context

    def plot_attention(self, block: int = 0) -> Figure:
        """Draw `attention(block)`, averaged over heads."""
        return plot_weights(self.attention(block), self.tokens[self._span(block)])

    def _span(self, block: int) -> slice:
        anchors = np.asarray(self.layouts[0].anchors)
        if not 0 <= block < len(anchors):
            raise UserError(f"The pack has blocks 0 to {len(anchors) - 1}, not {block}.")
        return slice(anchors[block] - self._pack.positions[anchors[block]], anchors[block] + 1)


def _pack_at(folder: RunFolder, config: Config, stream: PackStream, step: int, pack: int) -> Pack:
    count, is_head = config.train.packs_per_step or 1, Decisions.read(folder.clock).head_bytes
    window = (config.data.reuse_window or 0) // count
    order = uses(
        config.data.reuse or 1, window, lambda n: bool(is_head) or n * count < stream.per_epoch
    )
    index = next(itertools.islice(order, step - 1, None)).batch * count + pack
    if is_head and index >= stream.per_epoch:
        raise UserError(
            f"Step {step} has chats that were written during training. Name an earlier one."
        )
    return stream[index]


@library_defaults()
def inspect_step(run: str | os.PathLike[str], step: int = 1, pack: int = 0) -> StepView:
    """Rebuild a pack of a run, with the anchors that were drawn from it.

    Args:
        run: the run folder.
        step: counted from 1, as in the logs.
        pack: which of the step's packs, counted from 0.
    """
    folder = RunFolder(os.fspath(run))
    config = folder.stored_config()
    train, drafter = config.train, config.drafter
    assert train.steps is not None and train.packs_per_step and train.anchors
    assert drafter.block_size and drafter.layer_types and config.data.pack_tokens
    if not (1 <= step <= train.steps and 0 <= pack < train.packs_per_step):
        raise UserError(
            f"{folder.path} has steps 1 to {train.steps} and packs 0 to {train.packs_per_step - 1}."
        )
    if step <= (grown_at := Decisions.read(folder.clock).grown_at or 0):
        raise UserError(f"{folder.path} got more chats after step {grown_at}. Name a later step.")
    index = (step - 1) * train.packs_per_step + pack
    is_sliding = "full" not in drafter.layer_types and not config.data.feature_cache
    corpus = Corpus(
        TokenStore(folder.tokens),
        config.data,
        config.data.pack_tokens,
        train.seed,
        read_held_out(folder.config),
        kept_out=kept_out_of(folder),
        reach=drafter.window if is_sliding else None,
    )
    found = _pack_at(folder, config, corpus.stream, step, pack)
    anchor_seed = np.array([train.seed, index], np.uint32)
    anchors = pack_anchors(anchor_seed, found.supervised, found.positions, train.anchors)
    anchors, positions = anchors[anchors < len(found.tokens)], jnp.asarray(found.positions)
    layouts = [
        BlockLayout._of_pack(
            anchors,
            positions,
            drafter.block_size,
            drafter.window if kind == "sliding" else None,
            drafter.causal,
        )
        for kind in drafter.layer_types
    ]
    info = target_of(config.target)
    if info.vision:
        info.vision.shelf.mount(folder.tokens)
    texts = info.tokenizer.batch_decode(info.plain(found.tokens)[: found.used, None].tolist())
    return StepView(
        layouts, texts + ["(pad)"] * (len(found.tokens) - found.used), folder, info, found
    )
