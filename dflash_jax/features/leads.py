"""The features of a document behind a long lead. A start that leads share is computed once."""

import collections
import copy
import functools
import inspect
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor

from dflash_jax.errors import lacks_memory
from dflash_jax.logs import log
from dflash_jax.target.gpus import staged
from dflash_jax.target.load import Target
from dflash_jax.target.verify.rounding import probe_tokens, relative_errors, rounding

_CHUNK = 4096  # tokens in a pass
_LEAST_SHARED = 1024
_RECENT = 16  # documents, among which a shared start is looked for
KEPT_LENGTHS = 2  # the starts that are kept add up to so many of the longest document

Ids = Int[np.ndarray, " length"]


class _Start(NamedTuple):
    tokens: Ids
    cache: Any  # transformers' own
    features: Float[Tensor, "last F"]


class Leads:
    """It runs the target's own code with its own cache, and so suits any target."""

    def __init__(self, target: Target, taps: Sequence[int]) -> None:
        self._target, self._taps = target, taps
        self._starts: list[_Start] = []  # the one used last comes last
        self._recent = collections.deque[Ids](maxlen=_RECENT)
        self._longest = 0
        is_renamed = "cache" in inspect.signature(target.decoder.forward).parameters
        self._cache_argument = "cache" if is_renamed else "past_key_values"

    def features(self, tokens: Ids, count: int, most: int) -> Float[Tensor, "count F"]:
        """Those of a document's last `count` tokens. No call asks for more than `most`."""
        if not self._can_go_on:
            return self._target.tap_document(self._taps, tokens)[-count:]
        start = self._start_of(tokens, most)
        return self._go_on(start._replace(cache=copy.deepcopy(start.cache)), tokens, count).features

    def _start_of(self, tokens: Ids, most: int) -> _Start:
        shared = [_shared(tokens[:-1], other) for other in self._recent]
        self._recent.append(tokens)
        self._longest = max(self._longest, len(tokens))
        for n, start in enumerate(self._starts):
            if _shared(tokens[:-1], start.tokens) == len(start.tokens):
                self._starts.append(self._starts.pop(n))
                return start
        # The least is what all chats of a service share, and not only those of one conversation.
        if not (length := min((n for n in shared if n >= _LEAST_SHARED), default=0)):
            return self._empty()
        while length + sum(len(x.tokens) for x in self._starts) > KEPT_LENGTHS * self._longest:
            del self._starts[0]
        self._starts.append(self._go_on(self._empty(), tokens[:length], most))
        return self._starts[-1]

    def _empty(self) -> _Start:
        target = self._target
        none = target.embedding.new_empty(0, len(self._taps) * target.head.shape[1])
        return _Start(
            np.zeros(0, np.int32), transformers.DynamicCache(config=target.info.config), none
        )

    def _go_on(self, start: _Start, tokens: Ids, count: int, chunk: int = _CHUNK) -> _Start:
        """Extends the cache of `start`, which every layer must therefore pass through."""
        target, features = self._target, start.features
        taps = sorted({*self._taps, target.info.depth})
        for first in range(len(start.tokens), len(tokens), chunk):
            ids = staged(tokens[None, first : first + chunk], target.device)
            new = target.tap(taps, ids, use_cache=True, **{self._cache_argument: start.cache})[0]
            features = torch.cat([features, new[:, : features.shape[1]]])[-count:]
        return _Start(tokens, start.cache, features)

    @functools.cached_property
    def _can_go_on(self) -> bool:
        """Whether a document in pieces gets the features that it gets whole."""
        target = self._target
        tokens = probe_tokens(target, np.random.default_rng(0), 96)
        whole = target.tap_document(self._taps, tokens)
        try:
            pieces = self._go_on(self._empty(), tokens, len(tokens), chunk=32).features
            error = relative_errors(pieces[32:], whole[32:]).median()
        except Exception as failure:  # a model's own code may raise anything
            if lacks_memory(failure):
                raise
            error = torch.tensor(torch.inf)
        if not (agrees := bool(error < rounding(target, torch.tensor(max(self._taps))))):
            log.info("target: it cannot go on from its cache, so each long prompt is read whole")
        return agrees


def _shared(a: Ids, b: Ids) -> int:
    length = min(len(a), len(b))
    differs = np.flatnonzero(a[:length] != b[:length])
    return int(differs[0]) if len(differs) else length
