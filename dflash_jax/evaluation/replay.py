"""Acceptance by replay.

With greedy drafts, a verification round accepts exactly the drafted tokens that equal the target's
own continuation. So draft at every position of the target's answer, then walk the answer.

A sampled draft is verified by rejection sampling, which leaves the target's distribution p as it
is. Given that a token was written, it came from a draft of distribution q with the chance
min(1, q / p). So each token draws a uniform u, and is accepted by any draft whose q exceeds u·p.
"""

from collections.abc import Iterator, Sequence

import numpy as np
from jaxtyping import Float

from dflash_jax.config.sampler import GREEDY, Sampler
from dflash_jax.data.packs import Pack, fill_packs, make_pack, packed_length
from dflash_jax.decoding import Sampling
from dflash_jax.features.any_target import AnyTarget
from dflash_jax.features.chances import log_chances_of_each


def context_of(prompts: Sequence[list[int]], answers: Sequence[list[int]]) -> int:
    """The tokens before an anchor, on average."""
    pairs = zip(prompts, answers, strict=True)
    positions = [len(prompt) + n for prompt, answer in pairs for n in range(len(answer) - 1)]
    return round(np.mean(positions)) if positions else 1


class Replay:
    """Prompts and the target's answers to them, packed for any drafter."""

    def __init__(
        self,
        prompts: Sequence[list[int]],
        answers: Sequence[list[int]],
        size: int,
        sampler: Sampler = GREEDY,
        bars: Sequence[Float[np.ndarray, " answer"]] = (),
        reach: int | None = None,
    ) -> None:
        """`bars` are log(u·p) for each token of sampled answers."""
        self.prompts, self.answers, self.sampler, self._bars = prompts, answers, sampler, bars
        # Anchors are an answer's tokens but the last.
        documents = [
            (np.array(p + a), np.array([False] * len(p) + [True] * (len(a) - 1) + [False]))
            for p, a in zip(prompts, answers, strict=True)
        ]
        self.packs = [
            make_pack((documents[i] for i in group), size, reach)._replace(documents=group)
            for group in fill_packs([packed_length(x, size, reach) for _, x in documents], size)
        ]

    @classmethod
    def of(
        cls,
        target: AnyTarget,
        prompts: Sequence[list[int]],
        answers: Sequence[list[int]],
        size: int,
        sampling: Sampling,
        reach: int | None = None,
    ) -> "Replay":
        """The replay of answers that were written with `sampling`."""
        sampler, random = sampling.sampler, np.random.default_rng(sampling.seed)
        each = log_chances_of_each(target, sampler, prompts, answers) if sampler.temperature else ()
        bars = [chances - random.exponential(size=len(chances)) for chances in each]
        return cls(prompts, answers, size, sampler, bars, reach)

    def bars_in(self, pack: Pack, slots: int) -> Float[np.ndarray, "anchors slots"]:
        """What a sampled draft at each of the pack's anchors must exceed. Zeros if none is."""
        if not self._bars:
            return np.zeros((pack.supervised.sum(), slots))
        following = np.concatenate([self._bars[answer][1:] for answer in pack.documents])
        return np.lib.stride_tricks.sliding_window_view(np.pad(following, (0, slots - 1)), slots)

    @property
    def context(self) -> int:
        return context_of(self.prompts, self.answers)

    def anchors_by_answer(self, pack: Pack) -> Iterator[tuple[int, slice]]:
        """The number of each answer in the pack, and which of the pack's anchors are its own."""
        start = 0
        for answer in pack.documents:
            stop = start + len(self.answers[answer]) - 1
            yield answer, slice(start, stop)
            start = stop
