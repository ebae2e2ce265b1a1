"""Every setting that the config leaves open, as a pure function of what is known about the run.

`train` and `plan` both call `resolve`, so they cannot disagree. docs/recipes.md explains the
defaults.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np

from dflash_jax.config.keys import build, settings_of
from dflash_jax.config.sampler import Sampler
from dflash_jax.config.schema import Config, LossConfig, OptimConfig, TrainConfig
from dflash_jax.data.corpus import Counts
from dflash_jax.drafter.objective import Objective, default_gamma
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.subset import Subset
from dflash_jax.errors import UserError
from dflash_jax.evaluation.trees import check_trees, tree_budgets
from dflash_jax.kernels.backends import choose_kernels
from dflash_jax.kernels.loss.head import LogitTransform
from dflash_jax.planning.arithmetic import optimizer_flops, pack_flops
from dflash_jax.planning.feature_cache import FeatureDemand
from dflash_jax.planning.job import EVALUATIONS
from dflash_jax.settings.architecture import choose_mask_token, derive_spec, drafter_settings
from dflash_jax.target.fp8 import lacking_fp8
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.load import default_dtype, dtype_for
from dflash_jax.training.optimizer import Optimizer, learning_rate
from dflash_jax.training.plan import Hardware, StepPlan

EPOCHS = 6
_ROWS = 128  # a product is fastest with a multiple of this
_OPTIMIZER_SHARE = 0.125  # of the packs' arithmetic
_TOKENS_PER_ANCHOR, _LEAST_ANCHORS, _ANCHOR_MULTIPLE = 8, 512, 64
_ENOUGH_STEPS = 5000
_MOST_PACKS = 16  # to pay for the optimizer


@dataclasses.dataclass(frozen=True)
class ResolvedRun:
    config: Config  # as it was asked for; the other fields hold what it left open
    target: TargetInfo
    target_dtype: str
    plan: StepPlan
    passed_over: list[str]  # why no faster back end than the plan's is used
    max_length: int
    eval_prompts: int
    tree_budgets: tuple[int, ...]
    packs_per_step: int  # the plan's packs, less the empty ones that fill up the devices
    packs_per_epoch: int
    steps: int
    peak_rate: float
    # For a run by the clock: steps and their places in the schedule, joined by straight lines.
    schedule_knots: tuple[tuple[int, float], ...] = ()
    evaluations: int = EVALUATIONS  # that divide such a schedule into equal parts
    steps_undecided: bool = False  # the clock is yet to lower `steps`
    window: int = 0  # packs that are in use at a time; 0 for plain epochs
    reuse: float | None = 1.0  # of each within the window; None until the clock has decided
    epochs: float | None = None  # if `steps` follow the packs that the target is still writing

    @property
    def feature_dtype(self) -> Any:
        return jnp.bfloat16 if self.target_dtype == "bf16" else jnp.float32

    @property
    def sampler(self) -> Sampler:
        """How the target will be sampled in serving."""
        return self.target.sampler(self.config.serving)

    @property
    def replays(self) -> int:
        """How often each held-out prompt is answered: greedily, and as it will be sampled."""
        return 2 if self.sampler.temperature else 1

    def feature_demand(self, steps: float, hosts: int, is_decoded: bool) -> FeatureDemand:
        data, sizes = self.config.data, (self.packs_per_step, self.packs_per_epoch, hosts)
        places = bool(data.feature_cache), data.features_in_memory
        return FeatureDemand(steps, *sizes, *places, data.reuse, data.reuse_window, is_decoded)

    def learning_rate(self, step: int) -> float:
        """The rate of the zero-based `step`."""
        optim, end = self.config.optim, round(self.place(self.steps))
        return learning_rate(self.place(step), end, self.peak_rate, optim.warmup, optim.schedule)

    def place(self, step: int) -> float:
        """A step's place in the schedule: itself, unless the clock has stretched the schedule."""
        if len(self.schedule_knots) <= 2:
            return step
        return float(np.interp(step, *np.transpose(self.schedule_knots)))

    def progress(self, done: int) -> float:
        return self.place(done) / self.place(self.steps)

    def stored_config(self) -> Config:
        """A config that gives this run whatever the defaults and the devices of a later one are."""
        objective = self.plan.objective
        derived = drafter_settings(self.plan.spec) | {
            "target.model": self.target.name,
            "target.chat_template": self.target.template,
            "target.dtype": self.target_dtype,
            "data.pack_tokens": self.plan.tokens,
            "data.max_length": self.max_length,
            "data.eval_prompts": self.eval_prompts,
            "data.reuse": self.reuse,
            "data.reuse_window": self.window or self.config.data.reuse_window,
            "loss.terms": dict(objective.terms),
            "loss.weighting": objective.weighting,
            "loss.gamma": objective.gamma if objective.weighting == "decay" else None,
            "optim.lr": self.peak_rate,
            "train.steps": self.steps,
            "train.epochs": None,
            "train.anchors": self.plan.anchors,
            "train.packs_per_step": self.packs_per_step,
            "train.precision": self.plan.precision,
        }
        return build(settings_of(self.config) | derived | self.sampler.settings())


def resolve(
    config: Config,
    target: TargetInfo,
    hardware: Hardware,
    existing: DrafterSpec | None,
    counts: Counts,
) -> ResolvedRun:
    """`existing` is the drafter of a checkpoint or a warm start, whose shape the run keeps."""
    outline, passed_over = outline_step(config, target, hardware, existing)
    if not config.train.anchors:  # a long prompt needs none
        wanted = counts.answer_tokens + -counts.answer_tokens % _ANCHOR_MULTIPLE
        outline = dataclasses.replace(outline, anchors=min(outline.anchors, wanted))
    most = _packs_for_enough_steps(config.train, counts.packs_per_epoch)
    packs = config.train.packs_per_step or default_packs(outline, hardware.devices, most)
    spec = existing or _with_tokens_from_data(outline.spec, config, target, counts)
    scored = spec.vocabulary
    if config.loss.vocabulary == "seen" and not scored.tokens:
        seen = int(np.count_nonzero(counts.trained_tokens))
        scored = Subset.commonest(counts.trained_tokens, seen + -seen % _ROWS)
    return ResolvedRun(
        config=config,
        target=target,
        target_dtype=dtype_for(config.target, hardware.on_gpu),
        plan=dataclasses.replace(
            outline,
            spec=spec,
            packs=packs + -packs % hardware.devices,
            objective=dataclasses.replace(outline.objective, vocabulary=scored),
        ),
        passed_over=passed_over if hardware.on_gpu else [],
        max_length=target.lengths(config.data).max_length,
        eval_prompts=counts.eval_prompts,
        tree_budgets=tree_budgets(config.train.tree_budgets),
        packs_per_step=packs,
        packs_per_epoch=counts.packs_per_epoch,
        steps=_step_count(config.train, counts.packs_per_epoch, packs),
        peak_rate=_peak_rate(config.optim, spec),
    )


def reach_of(config: Config, target: TargetInfo, existing: DrafterSpec | None) -> int | None:
    """The tokens before an answer that are packed, if not all. A feature cache holds all."""
    with target.handling():
        windows = (existing or derive_spec(config.drafter, target)).windows
    return None if None in windows or config.data.feature_cache else max(filter(None, windows))


def decoder_supplies(config: Config, hosts: int) -> bool:
    """Whether the features of a new run's chats come from the decoder that writes them."""
    data, is_here = config.data, hosts == 1 and not config.answering_servers
    is_kept = data.features_in_memory and not data.feature_cache and data.reuse != 1
    return data.answers == "target" and is_here and is_kept


def outline_step(
    config: Config,
    target: TargetInfo,
    hardware: Hardware,
    existing: DrafterSpec | None,
) -> tuple[StepPlan, list[str]]:
    """A step of one pack, as far as it is known without the data, and the back ends passed over.

    It refuses settings that cannot work, so a run calls it before it spends time on the data.
    """
    if config.target.compile and not hardware.on_gpu:
        raise UserError("target.compile=true needs a GPU. Leave it unset.")
    target.sampler(config.serving)
    with target.handling():
        spec = existing or derive_spec(config.drafter, target)
    pack_tokens, max_length = target.lengths(config.data)
    if max_length > pack_tokens and (reach_of(config, target, spec) or pack_tokens) >= pack_tokens:
        raise UserError(
            f"data.max_length={max_length} exceeds data.pack_tokens={pack_tokens}. That needs a "
            "shorter drafter.window in every layer, and no data.feature_cache."
        )
    check_trees(spec, config.train.tree_budgets or ())
    usual = default_dtype(hardware.on_gpu)
    if config.train.precision == "fp8" and hardware.chip.capability < 8.9:
        raise UserError(
            f"train.precision=fp8 needs a GPU of sm89 or later (Ada, Hopper, Blackwell), not "
            f"{hardware.chip.name}. Use train.precision={usual}."
        )
    if target.in_fp8 and hardware.chip.capability < 8.9:
        raise lacking_fp8(hardware.chip.name)
    plan = StepPlan(
        spec,
        packs=1,
        tokens=pack_tokens,
        anchors=config.train.anchors or _default_anchors(config.train, pack_tokens, spec),
        objective=_objective(config.loss, spec, target),
        precision=config.train.precision or usual,
        remat=config.train.remat,
        optimizer=Optimizer(
            config.optim.name,
            config.optim.weight_decay,
            config.optim.clip,
            scales_taps=config.train.follow_budget or config.train.drills,
        ),
    )
    kernels, passed_over = choose_kernels(
        config.train.attention, hardware.chip, spec.head_dim, plan.dtype
    )
    return dataclasses.replace(plan, kernels=kernels), passed_over


def _with_tokens_from_data(
    spec: DrafterSpec, config: Config, target: TargetInfo, counts: Counts
) -> DrafterSpec:
    if config.drafter.mask_token_id is None and target.tokenizer:
        spec = dataclasses.replace(spec, mask_token_id=choose_mask_token(target, counts.all_tokens))
    if size := config.drafter.vocabulary:
        spec = dataclasses.replace(spec, vocabulary=Subset.commonest(counts.trained_tokens, size))
    return spec


def _objective(asked: LossConfig, spec: DrafterSpec, target: TargetInfo) -> Objective:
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
        teacher_transform=LogitTransform(target.logit_scale, target.soft_cap),
        sampled=asked.vocabulary == "sampled",
    )


def _peak_rate(asked: OptimConfig, spec: DrafterSpec) -> float:
    """Muon's formula runs through our best at width 512, 3e-3, and speculators' 1e-3 at 4,096."""
    usual = 6e-4 if asked.name == "adamw" else float(f"{0.068 / math.sqrt(spec.hidden_size):.2g}")
    return asked.lr or asked.lr_factor * usual


def _default_anchors(train: TrainConfig, pack_tokens: int, spec: DrafterSpec) -> int:
    """Blocks half as long are twice as many, for a step of the same size."""
    is_short = train.follow_budget and spec.block_size <= 8
    return max(pack_tokens // _TOKENS_PER_ANCHOR * (2 if is_short else 1), _LEAST_ANCHORS)


def _packs_for_enough_steps(train: TrainConfig, packs_per_epoch: int) -> float:
    """A short run gains more from further steps than it loses to the optimizer's time."""
    if not train.follow_budget or train.steps is not None:
        return _MOST_PACKS
    epochs = train.epochs or (EPOCHS / 2 if train.minutes else EPOCHS)
    return min(epochs * packs_per_epoch // _ENOUGH_STEPS, _MOST_PACKS)


def default_packs(plan: StepPlan, devices: int, most: float = _MOST_PACKS) -> int:
    """A multiple of `devices`. Muon costs as much for one pack as for many, so it gets more."""
    pack = pack_flops(plan, plan.tokens, np.arange(plan.tokens))
    wanted = min(optimizer_flops(plan) / (_OPTIMIZER_SHARE * pack), most)
    return devices * max(1, math.ceil(wanted / devices))


def _step_count(train: TrainConfig, packs_per_epoch: int, packs_per_step: int) -> int:
    if train.steps is not None:
        return train.steps
    return math.ceil((train.epochs or EPOCHS) * packs_per_epoch / packs_per_step)
