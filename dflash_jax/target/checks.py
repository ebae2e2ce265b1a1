"""Choosing how to run a target, by checking each way against the model's own outputs."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from dflash_jax.errors import UserError, first_line
from dflash_jax.logs import log
from dflash_jax.target.attention import CannotPack
from dflash_jax.target.features import Bucketed, Extractor, Graphed, Packed
from dflash_jax.target.load import Target

_PROBE = 24  # tokens of the document that is checked
# Tokens before it. Recurrent layers work in chunks of this many, so the document's sums are then
# rounded in the same way whatever precedes it.
_LEAD = 64
# Without a leak they are then the same to the bit. The bound allows for float32's rounding in
# products whose shapes change, and is far below one step of bf16, 4e-3.
_LEAK_TOLERANCE = 5e-4


def _errors(ours: Tensor, own: Tensor) -> Tensor:
    return (ours.float() - own.float()).norm(dim=-1) / own.float().norm(dim=-1).clamp(min=1e-12)


class _Probe:
    """A short document, and what the stock forward pass makes of it."""

    @torch.no_grad()
    def __init__(self, target: Target, taps: Sequence[int], size: int) -> None:
        self._target, self._length = target, min(_PROBE, size // 2)
        vocabulary = min(len(target.info.tokenizer), len(target.embedding))
        random = np.random.default_rng(0)
        self._text = random.integers(vocabulary, size=self._length)
        self._others = random.integers(vocabulary, size=(2, _LEAD))
        self._ids = torch.from_numpy(self._text[None]).to(target.device)
        self._own = target.model(input_ids=self._ids, output_hidden_states=True, use_cache=False)
        own = [*self._own.hidden_states, self._own.hidden_states[-1]]
        states = [own[tap + 1][0].to(target.device) for tap in taps]
        if any(state.shape != (self._length, target.embedding.shape[1]) for state in states):
            raise UserError(
                f"The layers of {target.info.name} pass on more than one residual stream, or one "
                "of another width than its embedding. Choose another target."
            )
        self._features = torch.stack(states, dim=1)
        self._tolerance = 1e-3 if target.dtype == torch.float32 else 5e-2
        # Rounding adds up over the layers: by 0.012·√depth in a random 64-layer model in bf16.
        growth = (0.4 * (torch.tensor(taps, device=target.device) + 1).sqrt()).clamp(min=1)
        self._rounding = self._tolerance * (1 if target.dtype == torch.float32 else growth)
        self._has_experts = any("expert" in name for name, _ in target.layers.named_parameters())

    @torch.no_grad()
    def check_matrices(self) -> None:
        target = self._target
        embedded = target.embedding[self._ids] * target.info.embedding_scale
        logits = self._own.hidden_states[-1].to(target.head.device) @ target.head.T
        logits *= target.info.logit_scale
        if cap := target.info.soft_cap:
            logits = cap * torch.tanh(logits / cap)
        pairs = {
            "embedding": (embedded, target.model.get_input_embeddings()(self._ids)),
            "head": (logits, self._own.logits.to(logits.device)),
        }
        for part, (ours, own) in pairs.items():
            if ours.shape != own.shape or not _errors(ours, own).max() < self._tolerance:
                raise UserError(
                    f"The {part} of {target.info.name} is more than a plain matrix, so engines "
                    "could not share it with a drafter. Choose another target."
                )

    def check_packed(self, extractor: Extractor, size: int | None = None) -> None:
        """The document gives the model's own features, whichever document precedes it."""
        first, second = (self._behind(other, extractor, size) for other in self._others)
        # Experts' products take rows of both documents, and round differently as those change.
        aligned = (size is None or size >= _LEAD + self._length) and not self._has_experts
        exact = aligned or self._target.dtype == torch.float32
        if not (_errors(first, second) < (_LEAK_TOLERANCE if exact else self._rounding)).all():
            raise CannotPack("a document leaks into the next")
        self._compare(first)

    def check_alone(self, extractor: Extractor) -> None:
        self._compare(self._behind(self._others[0], extractor, None))

    def _compare(self, features: Tensor) -> None:
        # The median, since rounding may send a few tokens to other experts.
        if not (_errors(features, self._features).median(0).values < self._rounding).all():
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
    """The fastest way to run packs of `size` tokens that reproduces the target's own states."""
    with target.info.handling():
        return _choose_extractor(target, taps, size, compiled)


def _choose_extractor(
    target: Target, taps: Sequence[int], size: int, compiled: bool | None
) -> Extractor:
    probe = _Probe(target, taps, size)
    probe.check_matrices()
    try:
        packed = _packed(target, taps, probe)
    except CannotPack as reason:
        if compiled:
            raise UserError(f"target.compile=true needs packing, but {reason}. Unset it.") from None
        log.info("target: documents cannot be packed, since %s", reason)
        try:
            probe.check_alone(bucketed := Bucketed(target, taps))
        except CannotPack as fault:
            raise UserError(f"Cannot train for {target.info.name}: {fault}.") from None
        return bucketed
    graphable = target.device.type == "cuda" and not target.spread  # a graph holds one GPU
    if not (graphable if compiled is None else compiled):
        return packed
    try:
        probe.check_packed(graphed := Graphed(target, taps, size, packed.windows), size)
    except torch.OutOfMemoryError:
        raise
    except Exception as error:  # the compiler raises many kinds
        problem = f"cannot compile the target: {first_line(error)}"
        if compiled:
            raise UserError(f"{problem}. Set target.compile=false.") from None
        log.warning("%s. It runs eagerly, and slower.", problem)
        return packed
    return graphed


def _packed(target: Target, taps: Sequence[int], probe: _Probe) -> Packed:
    config = target.info.config
    kinds = set((getattr(config, "layer_types", None) or [])[: max(taps) + 1])
    known = {"full_attention", "sliding_attention"}
    if others := kinds - known - ({"linear_attention"} if target.delta_layers else set()):
        raise CannotPack(f"it has layers of type {min(others)}")
    packed = Packed(target, taps)
    try:
        probe.check_packed(packed)
    except (TypeError, KeyError, AttributeError, ValueError) as error:
        raise CannotPack(f"it takes no custom attention ({first_line(error)})") from None
    # The probe is shorter than any real window, so it cannot notice a missing one.
    slides = "sliding_attention" in kinds if kinds else getattr(config, "sliding_window", None)
    if slides and not any(packed.windows):
        raise CannotPack("its layers do not state their window")
    return packed
