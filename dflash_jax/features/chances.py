"""How likely the target is to write given tokens, under a sampler."""

from collections.abc import Iterator, Sequence

import numpy as np
import torch
from jaxtyping import Float, Int
from torch import Tensor

from dflash_jax.config.sampler import Sampler
from dflash_jax.decoding.logits import ROWS, History, filtered, penalized
from dflash_jax.features.any_target import AnyTarget
from dflash_jax.target.load import Target
from dflash_jax.target.logits import scaled_and_capped

_AHEAD = 16  # prompts whose images are being decoded


def penalized_logits(
    target: AnyTarget,
    sampler: Sampler,
    tokens: Int[np.ndarray, " T"],
    at: Int[np.ndarray, " n"],
    starts: Int[np.ndarray, " n"],
) -> Iterator[Float[Tensor, "rows V"]]:
    """Those behind the positions `at`, in chunks. Each belongs to an answer from its `starts`."""
    info, device, known = target.info, target.head.device, tokens[: at[-1] + 1]
    states = target.final_states(known).to(device)
    ids, last, first = (
        torch.tensor(x, dtype=torch.long, device=device) for x in (info.plain(known), at, starts)
    )
    for rows, answers in zip(last.split(ROWS), first.split(ROWS), strict=True):
        logits = scaled_and_capped((states[rows] @ target.head.T).float(), info)
        yield penalized(logits, sampler, History.up_to(ids.expand(len(rows), -1), answers, rows))


@torch.no_grad()
def log_chances(
    target: AnyTarget, sampler: Sampler, prompt: list[int], answer: list[int]
) -> Float[np.ndarray, " answer"]:
    """The log-probability of each token of an answer that the target has sampled.

    Rounding may now put a token just beyond a filter's edge. It was drawn, so it counts as inside.
    """
    tokens, at = np.array(prompt + answer), len(prompt) - 1 + np.arange(len(answer))
    chunks = penalized_logits(target, sampler, tokens, at, np.full(len(at), len(prompt)))
    found = []
    for logits, drawn in zip(chunks, torch.tensor(answer).split(ROWS), strict=True):
        own = logits.gather(1, places := drawn.to(logits.device)[:, None])
        kept = filtered(logits, sampler).scatter(1, places, own)
        found.append(own[:, 0] / sampler.temperature - (kept / sampler.temperature).logsumexp(-1))
    return torch.cat(found).cpu().numpy()


def log_chances_of_each(
    target: AnyTarget, sampler: Sampler, prompts: Sequence[list[int]], answers: Sequence[list[int]]
) -> Iterator[Float[np.ndarray, " answer"]]:
    for number, (prompt, answer) in enumerate(zip(prompts, answers, strict=True)):
        if isinstance(target, Target) and target.info.vision:
            for coming in prompts[number : number + _AHEAD]:
                target.info.vision.begin([coming])
        yield log_chances(target, sampler, prompt, answer)
