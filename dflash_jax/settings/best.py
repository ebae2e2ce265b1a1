"""What `train.best` stands for, and the default's window. docs/recipes.md has the reasons."""

import math

from dflash_jax.config.keys import Settings
from dflash_jax.drafter.variants.dflash2 import DFlash2
from dflash_jax.settings.estimator import Machine
from dflash_jax.target.info import TargetInfo

_TESTED_IN_FP8 = "llama", "qwen2", "qwen3", "qwen3_5_text"


def best_settings(given: Settings, info: TargetInfo) -> Settings:
    """The settings to add. A resumed run is given every key, so no later release changes it."""
    hidden, is_best = info.config.hidden_size, given.get("train.best")
    has_window = is_best or given.get("train.follow_budget", True)
    found: Settings = {}
    # Each group yields to the keys before it, which it might contradict.
    groups: list[tuple[tuple[str, ...], Settings]] = []
    if has_window:
        groups += [
            (("drafter.init_from", "drafter.layer_types", "drafter.window"), _window(hidden))
        ]
    if is_best:
        groups += [
            (("drafter.init_from", "drafter.vocabulary"), _kind(hidden)),
            (("drafter.init_from", "loss.labels"), _loss(given)),
            ((), {"loss.vocabulary": "sampled"}),
        ]
    for stronger, group in groups:
        if not any(key in given for key in stronger):
            found |= group
    return {key: value for key, value in found.items() if key not in given}


def writing_precision(given: Settings, info: TargetInfo, machine: Machine) -> Settings:
    """For a target that writes in process: fp8 on the GPUs and families on which it has run."""
    is_plain = not (info.quantized or info.trust_remote_code or info.experts)
    is_hopper = machine.is_known and machine.gpu.capability == 9
    suits = is_hopper and is_plain and info.config.model_type in _TESTED_IN_FP8
    is_open = given.get("train.best") and not given.keys() & {"target.precision", "target.dtype"}
    return {"target.precision": "fp8"} if suits and is_open else {}


def _kind(hidden: int) -> Settings:
    """Every engine that serves a plain drafter for a target serves DFlash 2 for it too."""
    return {} if hidden % DFlash2.conv_group_size else {"drafter.kind": "dflash2"}


def _window(hidden: int) -> Settings:
    """The window grows with the width, from our 256 at 576 to speculators' 2,048 at 4,096.

    llama.cpp needs to be told whether blocks are causal.
    """
    window = min(max(2 ** round(math.log2(hidden / 2)), 256), 2048)
    return {"drafter.window": window, "drafter.causal": False}


def _loss(given: Settings) -> Settings:
    """DSpark's own loss already reads the teacher."""
    return {} if given.get("drafter.kind") == "dspark" else {"loss.terms": {"kl": 1.0}}
