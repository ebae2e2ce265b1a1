"""The drafter and its training for a budget: the tokens of answers that a run will have.

A drafter of the paper's size learns too slowly for a small budget, and then learns its chats by
heart. docs/recipes.md states the rule.
"""

import bisect
import math

from dflash_jax.config.keys import Settings
from dflash_jax.config.schema import DrafterConfig
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.planning.job import DRILL_STEPS
from dflash_jax.settings.architecture import derive_spec
from dflash_jax.settings.estimator import Estimator
from dflash_jax.target.info import TargetInfo

_PAPER_TOKENS, _LEAST_WIDTH = 5e8, 0.125  # the second of the paper's MLP
_DEEPER_FROM, _LEAST_LAYERS = (1e7, 1e8), 3  # tokens at which a layer is added
_SMALL_TOKENS, _SMALL_DECAY, _LEAST_DECAY = 3e6, 0.5, 0.1  # the last is speculators'
_SHORT_BLOCK, _SHORT_BLOCK_TOKENS = 8, 5e7
_DRILLED, _DRILL_SHARE = (3e5, 1e8), 0.25  # tokens; of a time limit
_MLP_MULTIPLE = 256  # as Muon's kernel needs
_GPUS = 8  # an engine may split the drafter over so many


def budget_settings(given: Settings, info: TargetInfo, tokens: float) -> Settings:
    """The settings to add to those of a new drafter."""
    with info.handling():
        paper = derive_spec(DrafterConfig(), info)
    width = min(max(math.cbrt(tokens / _PAPER_TOKENS), _LEAST_WIDTH), 1)
    mlp = paper.intermediate_size
    if width < 1:
        mlp = min(_MLP_MULTIPLE * max(round(width * mlp / _MLP_MULTIPLE), 1), mlp)
    decay = _SMALL_DECAY * math.sqrt(_SMALL_TOKENS / max(tokens, _SMALL_TOKENS))
    found: Settings = {
        "drafter.intermediate_size": mlp,
        "optim.weight_decay": round(max(decay, _LEAST_DECAY), 2),
    }
    if not given.keys() & {"drafter.layer_types", "drafter.target_layers"}:
        found["drafter.layers"] = _LEAST_LAYERS + bisect.bisect(_DEEPER_FROM, tokens)
    if not given.keys() & {"drafter.heads", "drafter.kv_heads", "drafter.head_dim"}:
        found |= _heads(paper, max(math.sqrt(width), 0.5))
    if tokens < _SHORT_BLOCK_TOKENS and given.get("drafter.kind") != "dspark":  # it has 7
        found["drafter.block_size"] = _SHORT_BLOCK
    return {key: value for key, value in found.items() if key not in given}


def drill_settings(given: Settings, tokens: float, estimator: Estimator) -> Settings:
    """They have been measured with two kinds. Much data should teach copying by itself."""
    config, train = estimator.config, estimator.config.train
    is_tried = config.drafter.kind in (None, "dflash", "dflash2") and config.optim.name == "muon"
    is_long = train.steps is None or train.steps >= DRILL_STEPS
    suits = is_tried and is_long and _DRILLED[0] <= tokens < _DRILLED[1]
    if "train.drills" in given or not (suits and estimator.machine.gpu.capability):
        return {}
    is_affordable = estimator.drill_seconds < _DRILL_SHARE * 60 * (train.minutes or math.inf)
    return {"train.drills": True} if is_affordable else {}


def _heads(paper: DrafterSpec, share: float) -> Settings:
    """Key heads are a power of two, so any number of GPUs divides them or they divide it."""
    heads = _GPUS * max(round(share * paper.heads / _GPUS), 1)
    if share == 1 or heads >= paper.heads:
        return {}
    fitting = (n for n in (8, 4, 2, 1) if n <= min(paper.kv_heads, heads // 4))
    return {"drafter.heads": heads, "drafter.kv_heads": next(fitting)}
