"""Looking at one pack of one step of a run: its tokens, its masks, and where a drafter looks."""

import dataclasses
import os

import jax.numpy as jnp
import numpy as np
from jaxtyping import Float
from matplotlib.figure import Figure

from dflash_jax.data.packs import Pack
from dflash_jax.data.store import TokenStore
from dflash_jax.errors import UserError
from dflash_jax.formats.load import load_drafter
from dflash_jax.kernels.attention import dense_weights
from dflash_jax.kernels.layout import BlockLayout
from dflash_jax.plots.attention import plot_weights
from dflash_jax.target.extractors import Bucketed
from dflash_jax.target.handoff import to_numpy
from dflash_jax.target.info import TargetInfo, read_target
from dflash_jax.target.model import Target
from dflash_jax.training.corpus import split_and_pack
from dflash_jax.training.folder import RunFolder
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

    def attention(self, block: int = 0) -> Float[np.ndarray, "layers heads B keys"]:
        """The run's best drafter's attention weights: on the block's document, then on itself.

        The target is loaded, and run on the CPU up to the block's anchor.
        """
        span, drafter, found = self._span(block), load_drafter(self._run.path), []
        target = Target.load(self._info, [], self._run.stored_config().target.dtype or "fp32")
        tokens, positions = self._pack.tokens[span], self._pack.positions[span]
        features = to_numpy(Bucketed(target, drafter.spec.target_layers)(tokens, positions))
        for layer in drafter.layers:
            layer.self_attn.observer = lambda *seen: found.append(dense_weights(*seen))
        ids = [*tokens[-1:].tolist(), *[drafter.spec.mask_token_id] * (drafter.spec.block_size - 1)]
        embedded = (
            jnp.asarray(to_numpy(target.embedding[ids]), jnp.float32) * drafter.spec.embedding_scale
        )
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
    assert train.steps is not None and train.packs_per_step
    assert drafter.block_size and drafter.layer_types
    if not (1 <= step <= train.steps and 0 <= pack < train.packs_per_step):
        raise UserError(
            f"{folder.path} has steps 1 to {train.steps} and packs 0 to {train.packs_per_step - 1}."
        )
    index = (step - 1) * train.packs_per_step + pack
    found = split_and_pack(TokenStore(folder.tokens), config.data, train.seed)[1][index]
    lottery = np.array([train.seed, index], np.uint32)
    anchors = pack_anchors(lottery, found.supervised, found.positions, train.anchors)
    shape = anchors[anchors < len(found.tokens)], jnp.asarray(found.positions), drafter.block_size
    layouts = [
        BlockLayout._of_pack(*shape, drafter.window if kind == "sliding" else None, drafter.causal)
        for kind in drafter.layer_types
    ]
    info = read_target(config.target.model, config.target.trust_remote_code)
    texts = info.tokenizer.batch_decode(found.tokens[: found.used, None].tolist())
    return StepView(
        layouts, texts + ["(pad)"] * (len(found.tokens) - found.used), folder, info, found
    )
