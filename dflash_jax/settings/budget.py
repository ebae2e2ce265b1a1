"""The drafter and its training for a budget: the tokens of answers that a run will have.

A drafter of the paper's size learns too slowly for a small budget, and then learns its chats by
heart. docs/recipes.md states the rule.
"""

import math

from dflash_jax.config.keys import Settings
from dflash_jax.config.schema import DrafterConfig
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.settings.architecture import derive_spec
from dflash_jax.target.info import TargetInfo

_PAPER_TOKENS, _SMALL_TOKENS = 5e8, 3e6
_SMALL_WIDTH, _LEAST_WIDTH = 0.25, 0.125  # of the paper's MLP, at the small budget and at any
_SMALL_DECAY, _LEAST_DECAY = 0.5, 0.1  # the second is speculators'
_SHORT_BLOCK, _SHORT_BLOCK_TOKENS = 8, 5e7
_MLP_MULTIPLE, _GPUS = 128, 8  # an engine may split the drafter over so many


def budget_settings(given: Settings, info: TargetInfo, tokens: float) -> Settings:
    """The settings to add to those of a new drafter."""
    with info.handling():
        paper = derive_spec(DrafterConfig(), info)
    exponent = math.log(_SMALL_WIDTH) / math.log(_SMALL_TOKENS / _PAPER_TOKENS)
    width = min(max((tokens / _PAPER_TOKENS) ** exponent, _LEAST_WIDTH), 1)
    mlp = _MLP_MULTIPLE * math.ceil(width * paper.intermediate_size / _MLP_MULTIPLE)
    decay = _SMALL_DECAY * math.sqrt(_SMALL_TOKENS / max(tokens, _SMALL_TOKENS))
    found: Settings = {
        "drafter.intermediate_size": min(mlp, paper.intermediate_size),
        "optim.weight_decay": round(max(decay, _LEAST_DECAY), 2),
    }
    if not given.keys() & {"drafter.heads", "drafter.kv_heads", "drafter.head_dim"}:
        found |= _heads(paper, math.sqrt(width))
    if tokens < _SHORT_BLOCK_TOKENS and given.get("drafter.kind") != "dspark":  # it has 7
        found["drafter.block_size"] = _SHORT_BLOCK
    return {key: value for key, value in found.items() if key not in given}


def _heads(paper: DrafterSpec, share: float) -> Settings:
    """Key heads are a power of two, so any number of GPUs divides them or they divide it."""
    heads = _GPUS * max(round(share * paper.heads / _GPUS), 1)
    if heads >= paper.heads:
        return {}
    fitting = (n for n in (8, 4, 2, 1) if n <= min(paper.kv_heads, heads // 4))
    return {"drafter.heads": heads, "drafter.kv_heads": next(fitting)}
