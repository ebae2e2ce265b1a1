"""A pass through the target's layers, with attention and recurrences over a paged cache.

The layers are handed a `Pass` as their `documents`. They find their part of the cache by the order
in which they ask, so nothing here knows a model's structure.
"""

import collections
import dataclasses
import math
from typing import Any, NamedTuple

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dflash_jax.decoding import reference
from dflash_jax.decoding.layout import PADDING, PAGE, Layout, Paged
from dflash_jax.target.fp8.reference import FP8
from dflash_jax.target.fused import fusing
from dflash_jax.target.load import Target
from dflash_jax.target.logits import scaled_and_capped
from dflash_jax.target.packing.attention import AttentionOptions


def operations(device: torch.device) -> Any:
    """The module with `store`, `attend`, `convolve`, `recur` and `sample` for this device."""
    if device.type != "cuda":
        return reference
    from dflash_jax.decoding import triton

    return triton


class _Store(NamedTuple):
    """One tensor of the cache, without its first axis."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    device: torch.device
    per_token: bool  # the first axis counts pages, or else rows


@dataclasses.dataclass
class CacheShape:
    """What the layers keep. It learns that by standing in for a `Pass` of one token."""

    in_fp8: bool = False  # keys and values
    taps: tuple[int, ...] = ()  # their features are the last store
    stores: list[_Store] = dataclasses.field(default_factory=list)
    windows: set[int | None] = dataclasses.field(default_factory=set)

    @classmethod
    def of(cls, target: Target, in_fp8: bool = False, taps: tuple[int, ...] = ()) -> "CacheShape":
        shape, zero = cls(in_fp8, taps), torch.zeros(1, dtype=torch.long, device=target.device)
        final_states(target, zero, zero, shape, taps)
        return shape

    def keep(self, features: Float[Tensor, "T F"]) -> None:
        self.stores.append(_Store((PAGE, features.shape[1]), features.dtype, features.device, True))

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        self.windows.add(options.window)
        for _, heads, _, size in (k.shape, v.shape):
            dtype = FP8 if self.in_fp8 else q.dtype
            self.stores.append(_Store((heads, PAGE, size), dtype, q.device, True))
            if self.in_fp8:
                self.stores.append(_Store((heads, PAGE), torch.float32, q.device, True))
        return q.new_zeros(1, 1, q.shape[1], v.shape[3])

    def recur(self, layer: Any, inputs: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
        state = layer.num_v_heads, layer.head_v_dim, layer.head_k_dim
        taps = layer.conv1d.weight.shape[-1]
        self.stores.append(_Store((taps, inputs.shape[1]), inputs.dtype, inputs.device, False))
        self.stores.append(_Store(state, torch.float32, inputs.device, False))
        return inputs.new_zeros(1, *state[:2])

    def bytes_by_device(self, per_token: bool) -> collections.Counter[torch.device]:
        total = collections.Counter[torch.device]()
        for store in self.stores:
            size = math.prod(store.shape) * store.dtype.itemsize // (PAGE if per_token else 1)
            total[store.device] += size * (store.per_token == per_token)
        return total

    def allocate(self, slots: int, pages: int) -> list[Tensor]:
        """Page 0 takes the keys and values of padding."""
        cache = [
            torch.empty(pages if per_token else slots, *shape, dtype=dtype, device=device)
            for shape, dtype, device, per_token in self.stores
        ]
        # A GPU reads whole pages, and what it gives no weight must still be a number.
        return [store.zero_() if store.is_cuda else store for store in cache]


class Pass:
    def __init__(self, layout: Layout, cache: list[Tensor]) -> None:
        self._layout, self._stores = layout, iter(cache)
        positions = layout.positions.clamp(min=0)
        places = layout.table[layout.slots, positions // PAGE] * PAGE + positions % PAGE
        self._places = places * (layout.positions != PADDING)

    def attend(self, q: Tensor, k: Tensor, v: Tensor, options: AttentionOptions) -> Tensor:
        layout, keys, values = self._on(q.device), self._next_paged(), self._next_paged()
        q, k, v = (x[0].transpose(0, 1) for x in (q, k, v))
        run = operations(q.device)
        run.store(k, v, keys, values, self._places.to(q.device))
        return run.attend(q, keys, values, layout, options)[None]

    def recur(self, layer: Any, inputs: Tensor, gate: Tensor, beta: Tensor) -> Tensor:
        layout, kept, states = self._on(inputs.device), next(self._stores), next(self._stores)
        run = operations(inputs.device)
        mixed = run.convolve(inputs, layer.conv1d.weight[:, 0], kept, layout)
        return run.recur(mixed, gate, beta, states, layout)

    def keep(self, features: Float[Tensor, "T F"]) -> None:
        next(self._stores).flatten(0, 1)[self._places] = features

    def _next_paged(self) -> Paged:
        numbers = next(self._stores)
        return Paged(numbers, next(self._stores) if numbers.dtype == FP8 else None)

    def _on(self, device: torch.device) -> Layout:
        """A target that is spread over several GPUs goes from one to the next."""
        if self._layout.positions.device != device:
            *tensors, stride = self._layout
            self._layout = Layout._make([*(x.to(device) for x in tensors), stride])
        return self._layout


@torch.no_grad()
def final_states(
    target: Target,
    tokens: Int[Tensor, " T"],
    positions: Int[Tensor, " T"],
    documents: Pass | CacheShape,
    taps: tuple[int, ...],
) -> Float[Tensor, "T H"]:
    """The features of any `taps` go into the cache."""
    width = target.head.shape[1]
    with target.packing(), fusing(target.fused_forwards):
        inputs = {"position_ids": positions.clamp(min=0)[None], "documents": documents}
        states = target.tap(sorted({*taps, target.info.depth}), tokens[None], **inputs)[0]
    if taps:
        documents.keep(states[:, : len(taps) * width])
    return states[:, -width:]


@torch.no_grad()
def read_images(
    target: Target, tokens: Int[np.ndarray, " T"], documents: Pass, taps: tuple[int, ...]
) -> Int[Tensor, ""] | int:
    """Passes one prompt through the whole model, into the cache.

    Returns by how much RoPE's positions then differ from the tokens', as with M-RoPE.
    """
    shift: Any = 0

    def hand_over(module: Any, args: Any, named: dict[str, Any]) -> tuple[Any, dict[str, Any]]:
        nonlocal shift
        if (positions := named.get("position_ids")) is not None:
            shift = positions.flatten()[-1] + 1 - len(tokens)
        return args, named | {"documents": documents, "attention_mask": None}

    hook = target.decoder.register_forward_pre_hook(hand_over, with_kwargs=True)
    with hook, target.packing(), fusing(target.fused_forwards):
        features = target.tap_document(sorted({*taps, target.info.depth}), tokens)
    if taps:
        documents.keep(features[:, : len(taps) * target.head.shape[1]])
    return shift


@torch.no_grad()
def logits_of(target: Target, states: Float[Tensor, "T H"]) -> Float[Tensor, "T V"]:
    products = target.model.get_output_embeddings()(states).to(target.device)
    return scaled_and_capped(products, target.info)
