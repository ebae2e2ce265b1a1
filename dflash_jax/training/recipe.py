"""How a run trains wherever its config is silent. docs/recipes.md has the evidence."""

import math
from typing import Any

import numpy as np

from dflash_jax.config import Config, LossConfig, OptimConfig, TrainConfig
from dflash_jax.console import log
from dflash_jax.drafter.objective import Objective, default_gamma
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.kernels.vocabulary import Squash
from dflash_jax.target.info import TargetInfo
from dflash_jax.training.flops import optimizer_flops, pack_flops
from dflash_jax.training.optimizer import Optimizer
from dflash_jax.training.plan import StepPlan

_OPTIMIZER_SHARE = 0.25  # of the packs' arithmetic
_MOST_PACKS = 16  # to pay for the optimizer


def step_plan(
    config: Config, info: TargetInfo, spec: DrafterSpec, tokens: int, precision: str
) -> StepPlan:
    """The plan of a step of one pack, on the XLA back end."""
    return StepPlan(
        spec,
        packs=1,
        tokens=tokens,
        anchors=config.train.anchors,
        objective=_objective(config.loss, spec, info),
        precision=precision,
        remat=config.train.remat,
        optimizer=Optimizer(config.optim.name, config.optim.weight_decay, config.optim.clip),
    )


def _objective(asked: LossConfig, spec: DrafterSpec, info: TargetInfo) -> Objective:
    if asked.gamma and asked.weighting == "dpace":
        log.warning("loss.gamma has no effect with loss.weighting=dpace")
    usual: dict[str, Any] = {
        "terms": {"ce": 1.0},
        "weighting": "decay" if asked.gamma else "dpace",
        "gamma": default_gamma(spec.block_size),
    } | spec.variant.recipe
    return Objective(
        terms=tuple((asked.terms or usual["terms"]).items()),
        labels=asked.labels,
        weighting=asked.weighting or usual["weighting"],
        gamma=asked.gamma or usual["gamma"],
        vocabulary=spec.vocabulary,
        teacher_squash=Squash(info.logit_scale, info.soft_cap),
    )


def peak_rate(asked: OptimConfig, spec: DrafterSpec) -> float:
    """Muon's joins 3e-3, the best found at width 512, with speculators' 1e-3 at 4,096."""
    usual = 6e-4 if asked.name == "adamw" else float(f"{0.068 / math.sqrt(spec.hidden_size):.2g}")
    return asked.lr or usual


def default_packs(plan: StepPlan, devices: int) -> int:
    """A multiple of `devices`. Muon costs as much for one pack as for many, so it gets more."""
    pack = pack_flops(plan, plan.tokens, np.arange(plan.tokens))
    wanted = min(optimizer_flops(plan) / (_OPTIMIZER_SHARE * pack), _MOST_PACKS)
    return devices * max(1, math.ceil(wanted / devices))


def step_count(train: TrainConfig, packs_per_epoch: int, packs_per_step: int) -> int:
    if train.steps is not None:
        return train.steps
    return math.ceil((train.epochs or 6) * packs_per_epoch / packs_per_step)
