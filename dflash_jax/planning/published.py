"""What drafters have reached with how much data, for judging which τ a budget may buy."""

from typing import TypedDict

from dflash_jax.planning.job import ANSWER_TOKENS, PROMPT_TOKENS


class Published(TypedDict):
    target: str
    data: str  # as its source states it
    tokens: float  # roughly, where the source counts only chats
    epochs: float | None
    accept_length: float
    prompts: str
    source: str


_CHAT_TOKENS = PROMPT_TOKENS + ANSWER_TOKENS
PUBLISHED = [
    Published(
        target="SmolLM2-1.7B",
        data="5.8M tokens",
        tokens=5.8e6,
        epochs=3.2,
        accept_length=2.80,
        prompts="its own held-out prompts",
        source="docs/results.md",
    ),
    Published(
        target="Qwen3.5-0.8B",
        data="240k maths chats",
        tokens=239_467 * _CHAT_TOKENS,
        epochs=1,
        accept_length=5.34,
        prompts="MATH-500",
        source="the model card of Moonlight556/Qwen3.5-0.8B-DFlash",
    ),
    *(
        Published(
            target="Qwen3-8B",
            data="800k chats",
            tokens=800_000 * _CHAT_TOKENS,
            epochs=6,
            accept_length=accept_length,
            prompts=prompts,
            source="arXiv 2602.06036",
        )
        for prompts, accept_length in {"MT-Bench": 4.24, "GSM8K": 6.54}.items()
    ),
]
