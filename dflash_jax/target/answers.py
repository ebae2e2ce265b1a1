"""The target's own answers to prompts."""

from collections.abc import Sequence

import torch
import transformers

from dflash_jax.console import progress
from dflash_jax.target.model import Target

_BATCH_ROWS = 64
_BATCH_TOKENS = 65536  # bounds the key/value cache


@torch.no_grad()
def answer(
    target: Target, prompts: Sequence[list[int]], max_new_tokens: int, max_length: int
) -> list[list[int]]:
    """Greedy answers, each ending with its stop token or at either limit."""
    stops = sorted(target.info.stop_tokens)
    # The model's own file may ask for sampling or penalties, which an engine's greedy mode ignores.
    target.model.generation_config = transformers.GenerationConfig()
    answers: list[list[int]] = [[] for _ in prompts]
    waiting = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))

    def room(i: int) -> int:
        return min(max_new_tokens, max_length - len(prompts[i]))

    with progress("Answering prompts", len(prompts)) as advance:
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
            generated = target.model.generate(
                input_ids=ids.to(target.device),
                attention_mask=mask.to(target.device),
                max_new_tokens=limit,
                do_sample=False,
                eos_token_id=stops or None,
                pad_token_id=stops[0] if stops else 0,
            )
            for i, tokens in zip(batch, generated[:, width:].tolist(), strict=True):
                ends = [n + 1 for n, token in enumerate(tokens) if token in stops]
                answers[i] = tokens[: ends[0]] if ends else tokens
            advance(len(batch))
    return answers
