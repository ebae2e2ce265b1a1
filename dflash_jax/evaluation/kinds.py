"""τ apart for reasoning, prose and tool calls. A round belongs to the kind of its first token."""

import bisect
import collections
import itertools
from collections.abc import Sequence

from dflash_jax.data.encoder import Encoder
from dflash_jax.evaluation.summary import OfKind

KINDS = "reasoning", "prose", "tool calls"
_PROMPT_END = 32  # tokens, which show whether it opens the reasoning


def by_kind(
    encoder: Encoder,
    prompts: Sequence[list[int]],
    answers: Sequence[list[int]],
    rounds: Sequence[list[int]],
) -> list[OfKind]:
    """Only the kinds that occur."""
    gains = collections.defaultdict[str, list[int]](list)
    for prompt, answer, own in zip(prompts, answers, rounds, strict=False):
        ends = _ends(encoder, prompt, answer)
        for first, gain in zip(itertools.accumulate([1, *own]), own, strict=False):
            gains[KINDS[bisect.bisect(ends, first)]].append(gain)
    total = sum(map(sum, gains.values()))
    return [
        OfKind(kind=kind, share=sum(own) / total, accept_length=sum(own) / len(own))
        for kind in KINDS
        if (own := gains[kind])
    ]


def _ends(encoder: Encoder, prompt: list[int], answer: list[int]) -> list[int]:
    """The tokens after which the reasoning ends, and the prose."""
    ends = encoder.template.ends_of_parts(
        encoder.decode(prompt[-_PROMPT_END:]), encoder.decode(answer)
    )
    counts = range(len(answer))
    return [
        bisect.bisect_left(counts, end, key=lambda n: len(encoder.decode(answer[:n])))
        for end in ends
    ]
