"""Choosing how to run a target, by checking each path against the model's own outputs."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dflash_jax.errors import UserError, first_line, lacks_memory
from dflash_jax.features.extractors import Bucketed, Extractor, Graphed, Packed
from dflash_jax.logs import log
from dflash_jax.target.info import USE_SERVERS
from dflash_jax.target.load import Target
from dflash_jax.target.logits import scaled_and_capped
from dflash_jax.target.packing.attention import CannotPack
from dflash_jax.target.verify import routing
from dflash_jax.target.verify.packable import require_windows, taking_documents
from dflash_jax.target.verify.rounding import TOLERANCES, probe_tokens, relative_errors, rounding
from dflash_jax.target.verify.sharpness import calm_attention
from dflash_jax.target.verify.sight import check_sight

_PROBE = 24  # tokens of the document that is checked
# Tokens before it. Recurrent layers work in chunks of this many, so the document's sums are then
# rounded in the same way whatever precedes it.
_LEAD = 64
# Without a leak they are then the same to the bit. The bound allows for float32's rounding in
# products whose shapes change, and is far below one step of bf16, 4e-3.
_LEAK_TOLERANCE = 5e-4
_FEW_FLIPS = 4  # layers, within which rounding leaves most tokens with their experts


class _Probe:
    """A short document, and what the stock forward pass makes of it."""

    @torch.no_grad()
    def __init__(self, target: Target, taps: Sequence[int], size: int) -> None:
        self._target, self._length = target, min(_PROBE, size // 2)
        random = np.random.default_rng(0)
        self._text = probe_tokens(target, random, self._length)
        self._others = probe_tokens(target, random, 2, _LEAD)
        self._ids = torch.from_numpy(self._text[None]).to(target.device)
        self._taps = torch.tensor(taps, device=target.device)
        with routing.same_experts(target):
            self._own, self._features = self._stock_pass()
        self._routed = self._stock_pass()[1] if routing.unsteady_routers(target) else None
        self._tolerance = TOLERANCES[target.dtype]
        self._rounding = rounding(target, self._taps)

    def _stock_pass(self) -> tuple[Any, Float[Tensor, "T taps H"]]:
        target = self._target
        out = target.model(input_ids=self._ids, output_hidden_states=True, use_cache=False)
        layers = [*out.hidden_states[1:], out.hidden_states[-1]]
        states = [layers[tap][0].to(target.device) for tap in self._taps.tolist()]
        if any(state.shape != (self._length, target.embedding.shape[1]) for state in states):
            raise UserError(
                f"The layers of {target.info.name} pass on more than one residual stream, or one "
                "of another width than its embedding. Choose another target."
            )
        return out, torch.stack(states, dim=1)

    @torch.no_grad()
    def check_matrices(self) -> None:
        target = self._target
        embedded = target.embedding[self._ids] * target.info.embedding_scale
        # Muse Glimmer norms the rows, and engines give its drafters the raw ones.
        norm = getattr(target.model.get_input_embeddings(), "embed_norm", torch.nn.Identity())
        embedded = norm(embedded)
        final = self._own.hidden_states[-1].to(target.head.device)
        logits = scaled_and_capped(final @ target.head.T, target.info)
        pairs = {
            "embedding": (embedded, target.model.get_input_embeddings()(self._ids)),
            "head": (logits, self._own.logits.to(logits.device)),
        }
        for part, (ours, own) in pairs.items():
            if ours.shape != own.shape or not relative_errors(ours, own).max() < self._tolerance:
                raise UserError(
                    f"The {part} of {target.info.name} is more than a plain matrix, so engines "
                    "could not share it with a drafter. Choose another target."
                )

    def check_packed(self, extractor: Extractor, size: int | None = None) -> None:
        """The document gives the model's own features, whichever document precedes it."""
        with routing.same_experts(self._target):
            first, second = (self._behind(other, extractor, size) for other in self._others)
        # Experts' products round differently as the other document's choice of them changes.
        steady = self._routed is not None or not routing.has_experts(self._target)
        aligned = steady and (size is None or size >= _LEAD + self._length)
        exact = aligned or self._target.dtype == torch.float32
        if not (
            relative_errors(first, second) < (_LEAK_TOLERANCE if exact else self._rounding)
        ).all():
            raise CannotPack("a document leaks into the next")
        self._compare(first, extractor, size)

    def check_alone(self, extractor: Extractor) -> None:
        with routing.same_experts(self._target):
            features = self._behind(self._others[0], extractor, None)
        self._compare(features, extractor, None)

    def _compare(self, features: Tensor, extractor: Extractor, size: int | None) -> None:
        """`features` are with the same experts for all. Early taps also show the routers' work."""
        agree = relative_errors(features, self._features).median(0).values < self._rounding
        if self._routed is not None:
            errors = relative_errors(self._behind(self._others[0], extractor, size), self._routed)
            agree &= (errors.quantile(0.25, dim=0) < self._rounding) | (self._taps >= _FEW_FLIPS)
        if not agree.all():
            raise CannotPack("the tapped features differ from its own hidden states")

    def _behind(self, other: np.ndarray, extractor: Extractor, size: int | None) -> Tensor:
        """The document's features in a pack that `other` opens."""
        size = size or _LEAD + self._length
        lead = min(_LEAD, size - self._length)
        tokens = np.concatenate([other[:lead], np.resize(self._text, size - lead)])
        positions = np.concatenate([np.arange(lead), np.arange(size - lead) % self._length])
        features = extractor(tokens, positions)[lead : lead + self._length]
        return features.clone().view_as(self._features)


def choose_extractor(
    target: Target, taps: Sequence[int], size: int, compiled: bool | None
) -> Extractor:
    """The fastest path for packs of `size` tokens that reproduces the target's own states."""
    with target.info.handling(), calm_attention(target):
        return _choose_extractor(target, taps, size, compiled)


def _choose_extractor(
    target: Target, taps: Sequence[int], size: int, compiled: bool | None
) -> Extractor:
    probe = _Probe(target, taps, size)
    probe.check_matrices()
    if target.info.vision:
        check_sight(target, taps)
    try:
        packed = _packed(target, taps, probe)
    except CannotPack as reason:
        if compiled:
            raise UserError(f"target.compile=true needs packing, but {reason}. Unset it.") from None
        log.info("target: documents cannot be packed, since %s", reason)
        try:
            probe.check_alone(bucketed := Bucketed(target, taps))
        except CannotPack as fault:
            raise UserError(f"Cannot run {target.info.name}: {fault}. {USE_SERVERS}") from None
        return bucketed
    graphable = target.device.type == "cuda" and not target.spread  # a graph holds one GPU
    if graphable and compiled is None and routing.waits_for_experts(target):
        log.warning(
            "target: a CUDA graph holds experts only in fp8, or in bf16 on sm90 and sm100, so it "
            "runs eagerly, at about 60% of the speed. With target.servers vLLM runs it"
        )
        return packed
    if not (graphable if compiled is None else compiled):
        return packed
    try:
        graphed = Graphed(target, taps, size, packed.windows)
        probe.check_packed(graphed, size)
    except Exception as error:  # the compiler raises many kinds
        if lacks_memory(error):
            raise
        problem = f"cannot compile the target: {first_line(error)}"
        if compiled:
            raise UserError(f"{problem}. Set target.compile=false.") from None
        log.warning("%s. It runs eagerly, and slower.", problem)
        return packed
    return graphed


def _packed(target: Target, taps: Sequence[int], probe: _Probe) -> Packed:
    packed, depth = Packed(target, taps), max(taps) + 1
    with taking_documents(target, depth):
        probe.check_packed(packed)
    require_windows(target, depth, packed.windows)
    return packed
