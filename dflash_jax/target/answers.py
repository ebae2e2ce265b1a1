"""The target's own answers to prompts."""

from collections.abc import Callable, Sequence

import torch
import transformers

from dflash_jax.data.chats import Chat, Message
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.rows import BadRow
from dflash_jax.target.model import Target

_BATCH_ROWS = 64
_BATCH_TOKENS = 65536  # bounds the key/value cache


@torch.no_grad()
def answer(
    target: Target,
    prompts: Sequence[list[int]],
    max_new_tokens: int,
    max_length: int,
    temperature: float = 0.0,
    seed: int = 0,
    advance: Callable[[float], None] = lambda count: None,
) -> list[list[int]]:
    """Answers that each end with a stop token or at either limit. Greedy at temperature 0."""
    torch.manual_seed(seed)
    sampling = {"temperature": temperature, "top_k": 0} if temperature else {}
    stops = sorted(target.info.stop_tokens)
    # The model's own file may ask for sampling or penalties, which an engine's greedy mode ignores.
    target.model.generation_config = transformers.GenerationConfig()
    answers: list[list[int]] = [[] for _ in prompts]
    waiting = sorted(range(len(prompts)), key=lambda i: -len(prompts[i]))

    def room(i: int) -> int:
        return min(max_new_tokens, max_length - len(prompts[i]))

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
            do_sample=bool(sampling),
            **sampling,
            eos_token_id=stops or None,
            pad_token_id=stops[0] if stops else 0,
        )
        for i, tokens in zip(batch, generated[:, width:].tolist(), strict=True):
            ends = [n + 1 for n, token in enumerate(tokens) if token in stops]
            answers[i] = tokens[: ends[0]] if ends else tokens
        advance(len(batch))
    return answers


def answer_chats(
    target: Target,
    encoder: Encoder,
    max_new_tokens: int,
    temperature: float,
    seed: int,
    chats: Sequence[Chat],
) -> list[Message | BadRow]:
    """The assistant's next message in each chat, as a server would return it."""
    results: dict[int, Message | BadRow] = {}
    prompts = {}
    for n, chat in enumerate(chats):
        try:
            prompts[n] = encoder.prompt(chat)
        except BadRow as bad:
            results[n] = bad
    limits = max_new_tokens, encoder.max_length, temperature, seed
    for n, tokens in zip(prompts, answer(target, [*prompts.values()], *limits), strict=True):
        stopped = tokens[-1] in target.info.stop_tokens
        text = encoder.decode(tokens[:-1] if stopped else tokens)
        message = encoder.template.read_answer(chats[n], text)
        results[n] = message | {"finish_reason": "stop" if stopped else "length"}
    return [results[n] for n in range(len(chats))]
