"""The target's own answers to prompts."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import transformers

from dflash_jax.frontend import Advance
from dflash_jax.target.load import Target

_BATCH_ROWS = 64
_BATCH_TOKENS = 65536  # bounds the key/value cache


class Sampling(NamedTuple):
    max_new_tokens: int
    max_length: int  # of a prompt and its answer together
    temperature: float = 0.0  # 0 is greedy
    seed: int = 0


@torch.no_grad()
def answer(
    target: Target,
    prompts: Sequence[list[int]],
    sampling: Sampling,
    advance: Advance = lambda count: None,
) -> list[list[int]]:
    """Answers that each end with a stop token or at either limit."""
    torch.manual_seed(sampling.seed)
    options = {"temperature": sampling.temperature, "top_k": 0} if sampling.temperature else {}
    stops = sorted(target.info.stop_tokens)
    # The model's own file may ask for sampling or penalties, which an engine's greedy mode ignores.
    target.model.generation_config = transformers.GenerationConfig()
    answers: list[list[int]] = [[] for _ in prompts]
    waiting = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))

    def room(i: int) -> int:
        return min(sampling.max_new_tokens, sampling.max_length - len(prompts[i]))

    while waiting:
        width, limit = len(prompts[waiting[0]]), room(waiting[0])
        rows = max(1, min(_BATCH_ROWS, _BATCH_TOKENS // (width + limit)))
        batch = [i for i in waiting[:rows] if room(i) == limit]
        waiting = waiting[len(batch) :]
        ids = torch.zeros(len(batch), width, dtype=torch.long)
        mask = torch.zeros_like(ids)
        for row, i in enumerate(batch):
            ids[row, -len(prompts[i]) :] = torch.tensor(prompts[i])
            mask[row, -len(prompts[i]) :] = 1
        with target.info.handling():
            generated = target.model.generate(
                input_ids=ids.to(target.device),
                attention_mask=mask.to(target.device),
                max_new_tokens=limit,
                do_sample=bool(options),
                **options,
                eos_token_id=stops or None,
                pad_token_id=stops[0] if stops else 0,
            )
        for i, tokens in zip(batch, generated[:, width:].tolist(), strict=True):
            ends = [n + 1 for n, token in enumerate(tokens) if token in stops]
            answers[i] = tokens[: ends[0]] if ends else tokens
        advance(len(batch))
    return answers
