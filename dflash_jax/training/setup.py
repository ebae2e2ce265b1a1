"""From a config to everything that a run decides before it loads any weights."""

import dataclasses
import math
from pathlib import Path
from typing import Any

import numpy as np

from dflash_jax import settings
from dflash_jax.config import Config, DataConfig, DrafterConfig, TrainConfig
from dflash_jax.console import log
from dflash_jax.data.packs import PackStream
from dflash_jax.data.prepare import fingerprint_of, open_store, read_prompts
from dflash_jax.data.rows import find_file
from dflash_jax.data.store import TokenStore
from dflash_jax.data.template import ChatEncoder
from dflash_jax.drafter.objective import default_gamma
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.errors import UserError
from dflash_jax.formats.checkpoints import stored_spec
from dflash_jax.formats.engine import HostWeights
from dflash_jax.formats.load import read_drafter
from dflash_jax.kernels.attention import choose_backend, compute_capability
from dflash_jax.target.info import TargetInfo, read_target
from dflash_jax.target.size import count_weights
from dflash_jax.training import derive
from dflash_jax.training.cluster import Cluster
from dflash_jax.training.devices import Placement, place
from dflash_jax.training.folder import RunFolder
from dflash_jax.training.optimizer import AdamW
from dflash_jax.training.step import StepPlan

_EVAL_PROMPTS = 64


@dataclasses.dataclass(frozen=True)
class Setup:
    """`config` has every derived key filled in, except those that depend on the data."""

    config: Config
    info: TargetInfo
    team: Cluster
    placement: Placement
    plan: StepPlan
    warm_start: HostWeights | None


@dataclasses.dataclass(frozen=True)
class Corpus:
    store: TokenStore
    stream: PackStream
    prompts: list[list[int]]  # to evaluate on


def inspect(config: Config, folder: RunFolder, team: Cluster) -> Setup:
    """Check the target, the devices and the drafter's shape. Writes nothing."""
    info = read_target(config.target.model, config.target.trust_remote_code)
    placement = place(config.target, config.train.gpus, lambda: count_weights(info, 0)[0], team)
    if config.target.compile and not placement.on_gpu:
        raise UserError("target.compile=true needs a GPU. Leave it unset.")
    if folder.has_checkpoint():
        spec, warm_start = stored_spec(folder.checkpoints), None
        derive.check_fits(spec, f"The run {folder.path}", config.drafter, info)
    else:
        spec, warm_start = drafter_for(config.drafter, info)

    device, devices = placement.drafter[0], len(placement.drafter)
    usual = "bf16" if placement.on_gpu else "fp32"
    pack_tokens, max_length = lengths_for(config.data, info)
    packs = config.train.packs_per_step or devices
    if empty := -packs % devices:
        log.warning(
            f"train.packs_per_step={packs} is no multiple of {devices} devices, so {empty} packs "
            "of each step are empty"
        )
    plan = step_plan(config, spec, pack_tokens, packs + empty, config.train.precision or usual)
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
        "loss.gamma": plan.gamma,
        "train.packs_per_step": packs,
        "train.precision": plan.precision,
    }
    plan = dataclasses.replace(plan, backend=backend)
    return Setup(settings.update(config, derived), info, team, placement, plan, warm_start)


def drafter_for(asked: DrafterConfig, info: TargetInfo) -> tuple[DrafterSpec, HostWeights | None]:
    """A new run's drafter, and the weights that it starts from if it has any."""
    weights = None
    if asked.init_from:
        spec, weights = read_drafter(asked.init_from)
        derive.check_fits(spec, asked.init_from, asked, info)
    else:
        spec = derive.derive_spec(asked, info)
    if weights or asked.mask_token_id is not None:
        derive.check_mask_token(spec.mask_token_id, info)
    return spec, weights


def lengths_for(data: DataConfig, info: TargetInfo) -> tuple[int, int]:
    """The tokens of a pack, and of the longest document."""
    pack_tokens = data.pack_tokens or max(4096, data.max_length or 0)
    max_length = data.max_length or min(pack_tokens, info.max_positions)
    if max_length > min(pack_tokens, info.max_positions):
        raise UserError(
            f"data.max_length={max_length} exceeds data.pack_tokens={pack_tokens} or the target's "
            f"{info.max_positions} positions."
        )
    return pack_tokens, max_length


def step_plan(
    config: Config, spec: DrafterSpec, tokens: int, packs: int, precision: str
) -> StepPlan:
    return StepPlan(
        spec,
        packs=packs,
        tokens=tokens,
        anchors=config.train.anchors,
        gamma=config.loss.gamma or default_gamma(spec.block_size),
        precision=precision,
        remat=config.train.remat,
        optimizer=AdamW(config.optim.weight_decay, config.optim.clip),
        loss_scale=config.loss.terms["ce"],
    )


def step_count(train: TrainConfig, packs_per_epoch: int, packs_per_step: int) -> int:
    if train.steps is not None:
        return train.steps
    return math.ceil((train.epochs or 6) * packs_per_epoch / packs_per_step)


def open_corpus(setup: Setup, folder: RunFolder, trained_on: str | None) -> tuple[Setup, Corpus]:
    """Tokenize, split and pack the data, and settle the keys that depend on it.

    `trained_on` is the fingerprint of the data behind a checkpoint that is being resumed.
    """
    config, info = setup.config, setup.info
    data, train = config.data, config.train
    assert data.max_length and train.packs_per_step
    path = find_file("data.path", data.path)
    encoder = ChatEncoder(info.tokenizer, info.stop_tokens, data.thinking)
    fingerprint = fingerprint_of(path, encoder, data.max_length)
    if trained_on not in (None, fingerprint):
        raise UserError(
            f"data.path={data.path}, or the target's tokenizer or template, is not what the run "
            f"{folder.path} was trained on. Name another --out; drafter.init_from can build on it."
        )
    if setup.team.leads:
        open_store(folder.tokens, fingerprint, path, encoder, data.max_length, data.max_skipped)
    setup.team.meet()
    store = TokenStore(folder.tokens)

    count = data.eval_prompts
    if data.eval_path:
        count = _EVAL_PROMPTS if count is None else count
        eval_file = find_file("data.eval_path", data.eval_path)
        documents, prompts = (
            store.split(0)[0],
            read_prompts(eval_file, encoder, count, data.max_length),
        )
    else:
        distinct = len(np.unique(store.groups))
        count = min(_EVAL_PROMPTS, distinct - 1, -(-distinct // 10)) if count is None else count
        if count >= distinct:
            raise UserError(
                f"data.eval_prompts={count} would hold out all {distinct} prompts of {path}."
            )
        documents, prompts = store.split(count)
    stream = PackStream(store, documents, setup.plan.tokens, train.seed)
    log.info(
        "packs: %s of %d tokens, %.1f%% full; %d prompts to evaluate on",
        *(f"{stream.per_epoch:,}", stream.size, 100 * stream.fill, len(prompts)),
    )
    if not prompts:
        log.warning("with no prompts to evaluate on, the export is the last drafter, not the best")

    mask = config.drafter.mask_token_id
    mask = derive.choose_mask_token(info, store.used_tokens) if mask is None else mask
    derived: dict[str, Any] = {
        "drafter.mask_token_id": mask,
        "data.path": str(path.absolute()),
        "data.eval_path": data.eval_path and str(Path(data.eval_path).expanduser().absolute()),
        "data.eval_prompts": count,
        "target.model": info.name,
        "train.steps": step_count(train, stream.per_epoch, train.packs_per_step),
        "train.epochs": None,
    }
    spec = dataclasses.replace(setup.plan.spec, mask_token_id=mask)
    settled = dataclasses.replace(
        setup,
        config=settings.update(config, derived),
        plan=dataclasses.replace(setup.plan, spec=spec),
    )
    return settled, Corpus(store, stream, prompts)
