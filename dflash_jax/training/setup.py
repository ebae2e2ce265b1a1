"""From a config to everything that a run decides before it loads any weights."""

import dataclasses
import functools

import numpy as np

from dflash_jax import settings
from dflash_jax.config import Config, DrafterConfig
from dflash_jax.console import log
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.drafter.subset import Subset
from dflash_jax.errors import UserError
from dflash_jax.evaluation.replay import check_trees
from dflash_jax.formats.checkpoints import stored_spec
from dflash_jax.formats.engine import Stored
from dflash_jax.formats.load import read_drafter
from dflash_jax.kernels.attention import choose_backend, compute_capability
from dflash_jax.target.info import TargetInfo, read_target
from dflash_jax.training import derive, recipe
from dflash_jax.training.cluster import Cluster
from dflash_jax.training.corpus import Corpus, lengths_for
from dflash_jax.training.devices import Placement, place
from dflash_jax.training.folder import RunFolder
from dflash_jax.training.plan import StepPlan

_ROWS = 128  # a product is fastest with a multiple of this


@dataclasses.dataclass(frozen=True)
class Setup:
    """`config` has every derived key filled in, except those that depend on the data."""

    config: Config
    info: TargetInfo
    team: Cluster
    placement: Placement
    plan: StepPlan
    warm_start: Stored | None


def inspect(config: Config, folder: RunFolder, team: Cluster) -> Setup:
    """Check the target, the devices and the drafter's shape. Writes nothing."""
    info = read_target(config.target.model, config.target.trust_remote_code)
    placement = place(config.target, config.train.gpus, info, team)
    if config.target.compile and not placement.on_gpu:
        raise UserError("target.compile=true needs a GPU. Leave it unset.")
    if folder.has_checkpoint():
        spec, warm_start = stored_spec(folder.checkpoints), None
        derive.fitted(Stored(spec, {}, {}), f"The run {folder.path}", info)
        derive.check_unchanged(spec, f"The run {folder.path}", config.drafter)
    else:
        spec, warm_start = drafter_for(config.drafter, info)

    check_trees(spec, config.train.tree_budgets or ())

    device, devices = placement.drafter[0], len(placement.drafter)
    usual = "bf16" if placement.on_gpu else "fp32"
    pack_tokens, max_length = lengths_for(config.data, info)
    plan = recipe.step_plan(config, info, spec, pack_tokens, config.train.precision or usual)
    packs = config.train.packs_per_step or recipe.default_packs(plan, devices)
    if empty := -packs % devices:
        log.warning(
            f"train.packs_per_step={packs} is no multiple of {devices} devices, so {empty} packs "
            "of each step are empty"
        )
    if plan.precision == "fp8" and compute_capability(device) < 8.9:
        raise UserError(
            f"train.precision=fp8 needs a GPU of sm89 or later (Ada, Hopper, Blackwell), not "
            f"{device.device_kind}. Use train.precision={usual}."
        )
    backend = choose_backend(config.train.attention, device, spec.head_dim, plan.dtype)
    derived = derive.drafter_settings(spec) | {
        "drafter.mask_token_id": spec.mask_token_id if warm_start else config.drafter.mask_token_id,
        "target.dtype": config.target.dtype or usual,
        "data.pack_tokens": pack_tokens,
        "data.max_length": max_length,
        "loss.terms": dict(plan.objective.terms),
        "loss.weighting": plan.objective.weighting,
        "loss.gamma": plan.objective.gamma if plan.objective.weighting == "decay" else None,
        "optim.lr": recipe.peak_rate(config.optim, spec),
        "train.packs_per_step": packs,
        "train.precision": plan.precision,
    }
    plan = dataclasses.replace(plan, packs=packs + empty, backend=backend)
    return Setup(settings.update(config, derived), info, team, placement, plan, warm_start)


def drafter_for(asked: DrafterConfig, info: TargetInfo) -> tuple[DrafterSpec, Stored | None]:
    """A new run's drafter, and the one that it starts from if there is one."""
    start = None
    if asked.init_from:
        start = derive.fitted(read_drafter(asked.init_from), asked.init_from, info)
        derive.check_unchanged(start.spec, asked.init_from, asked)
    spec = start.spec if start else derive.derive_spec(asked, info)
    if start or asked.mask_token_id is not None:
        derive.check_mask_token(spec.mask_token_id, info)
    return spec, start


def settle(setup: Setup, corpus: Corpus, resuming: bool) -> Setup:
    """Fill in what depends on the data: the mask token, the vocabularies and the steps."""
    config, info, spec = setup.config, setup.info, setup.plan.spec
    assert config.train.packs_per_step
    count = functools.cache(lambda: corpus.store.token_counts(spec.vocab_size, corpus.documents))
    if config.drafter.mask_token_id is None:
        mask = derive.choose_mask_token(info, lambda: corpus.store.token_counts(spec.vocab_size))
        spec = dataclasses.replace(spec, mask_token_id=mask)
    if config.drafter.vocabulary and not (resuming or setup.warm_start):
        spec = dataclasses.replace(
            spec, vocabulary=Subset.commonest(count(), config.drafter.vocabulary)
        )
    scored = spec.vocabulary
    if scored.tokens:
        log.info(
            "vocabulary: %d tokens, which cover %.1f%% of the data. Only vLLM serves that",
            *(len(scored.tokens), 100 * scored.rows_of(count()).sum() / count().sum()),
        )
    elif config.loss.vocabulary == "seen":
        scored = Subset.commonest(count(), -(-int(np.count_nonzero(count())) // _ROWS) * _ROWS)
        log.info("loss: over %d of the %d tokens", scored.size(spec.vocab_size), spec.vocab_size)
    objective = dataclasses.replace(setup.plan.objective, vocabulary=scored)
    derived = corpus.settled | {
        "drafter.mask_token_id": spec.mask_token_id,
        "target.model": info.name,
        "train.steps": recipe.step_count(
            config.train, corpus.stream.per_epoch, config.train.packs_per_step
        ),
        "train.epochs": None,
    }
    plan = dataclasses.replace(setup.plan, spec=spec, objective=objective)
    return dataclasses.replace(setup, config=settings.update(config, derived), plan=plan)
