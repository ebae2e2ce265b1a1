"""A run, in the order in which it happens: data, programs, target, state, then the loop."""

import concurrent.futures
import contextlib
import dataclasses
import functools
import logging
import time
import uuid

import jax.numpy as jnp
from jax.sharding import Mesh

from dflash_jax.console import log
from dflash_jax.errors import UserError
from dflash_jax.evaluation.replay import tree_budgets
from dflash_jax.files import digest
from dflash_jax.training import recipe, sharding, state
from dflash_jax.training.corpus import open_corpus
from dflash_jax.training.devices import keep_compiled_programs
from dflash_jax.training.estimate import weight_count
from dflash_jax.training.evaluator import compile_draft
from dflash_jax.training.feed import Feed
from dflash_jax.training.folder import RunFolder
from dflash_jax.training.hardware import peak_flops
from dflash_jax.training.keeper import Keeper, Saved, read_newest, recipe_notes
from dflash_jax.training.loop import Loop
from dflash_jax.training.meter import Meter
from dflash_jax.training.metrics import MetricsLog, Wandb
from dflash_jax.training.optimizer import learning_rate
from dflash_jax.training.reporting import write_report
from dflash_jax.training.setup import Setup, settle
from dflash_jax.training.step import compile_step
from dflash_jax.training.watchdog import Watchdog
from dflash_jax.training.wiring import load_targets, wire


def train(setup: Setup, folder: RunFolder, watchdog: Watchdog, started: float) -> int:
    """Returns the exit status: 0, or 128 plus the signal that stopped the run."""
    # Orbax logs a traceback for every array that it fails on, before it raises the error itself.
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    saved = read_newest(folder)
    record = saved.record if saved else {}
    corpus = open_corpus(setup.config, setup.info, folder, setup.team, record.get("data"))
    setup = settle(setup, corpus, resuming=bool(saved))
    config, plan, team = setup.config, setup.plan, setup.team
    assert config.train.steps is not None and config.train.packs_per_step
    steps = range(record.get("step", 0), config.train.steps)
    if steps.start > steps.stop:
        raise UserError(f"The run is at step {steps.start}, past train.steps={steps.stop}.")
    _describe(setup)

    mesh = sharding.make_mesh(setup.placement.drafter)
    if setup.placement.on_gpu:
        keep_compiled_programs()
    with contextlib.ExitStack() as stack:
        # The programs need only shapes, so they compile while the target loads.
        background = concurrent.futures.ThreadPoolExecutor(3, "compile")
        stack.callback(background.shutdown, cancel_futures=True)
        target_dtype = jnp.bfloat16 if config.target.dtype == "bf16" else jnp.float32
        step = background.submit(compile_step, plan, mesh, target_dtype)
        draft = background.submit(
            compile_draft, plan, mesh, target_dtype, tree_budgets(config.train.tree_budgets)
        )
        initial = background.submit(_initial_state, setup, mesh, saved)
        del saved

        targets = load_targets(setup, folder, record.get("target"))
        loaded = time.monotonic()
        if team.leads:
            folder.write_config(config)
        wired = wire(setup, corpus, folder, targets, mesh, draft.result, resuming=bool(record))
        compiled, resumed_at = step.result(), record.get("step")
        initial.result()  # its collectives must come before any other, on every process
        team.meet()

        identity = {
            "target": targets[0].fingerprint,
            "data": corpus.store.fingerprint,
            "evaluation": digest(corpus.prompts, config.data.eval_tokens),
            "wandb_id": record.get("wandb_id") or uuid.uuid4().hex[:12],
        }
        keeper = Keeper(
            folder,
            plan.spec,
            identity,
            config.train.keep_checkpoints,
            resumed_at,
            recipe_notes(config),
            wired.shipped,
            team,
        )
        stack.callback(keeper.close)
        metrics = None
        if team.leads:
            wandb = Wandb(
                config.wandb, identity["wandb_id"], folder.path, dataclasses.asdict(config)
            )
            stack.push(lambda kind, *_: wandb.close(failed=kind is not None))
            metrics = MetricsLog(folder.metrics, resumed_at, wandb)
        feature_type = plan.feature_width, targets[0].dtype
        packs, seed = config.train.packs_per_step, config.train.seed
        feed = Feed(corpus.stream, wired.sources, mesh, feature_type, packs, seed, steps)
        stack.callback(feed.close)
        optim, peak_lr = config.optim, recipe.peak_rate(config.optim, plan.spec)
        peak = peak_flops(mesh.devices.flat[0].device_kind, plan.precision)
        loop = Loop(
            state=initial.result(),
            steps=steps,
            advance=lambda state, batch, rate: compiled(state, wired.frozen, batch, rate),
            rate=lambda n: learning_rate(n, steps.stop, peak_lr, optim.warmup, optim.schedule),
            evaluator=wired.evaluator,
            report=functools.partial(write_report, folder, config, corpus.encoder, wired.evaluator),
            feed=feed,
            meter=Meter(plan, peak and peak * mesh.size, record.get("skipped_steps", 0)),
            metrics=metrics,
            team=team,
            watchdog=watchdog,
            keeper=keeper,
            every=config.train,
            profile_to=folder.path / "profile" if config.train.profile else None,
            on_first_step=lambda: log.info(
                "first step done %.1f s after the target was loaded, %.1f s after the start",
                *(time.monotonic() - loaded, time.monotonic() - started),
            ),
        )
        if resumed_at is None:
            # Random weights are never worth exporting, unless they are all there will be.
            loop.judge(0, export=bool(setup.warm_start) or not steps)
        else:
            log.info("resuming at step %d of %d", resumed_at, steps.stop)
            if not steps and not folder.export.exists():
                loop.judge(resumed_at)
        team.meet()
        signal = loop.run()
        team.meet()  # the leader may still have been writing
        if signal:
            return 128 + signal

    log.info("exported to %s after %.0f s", folder.export, time.monotonic() - started)
    if keeper.best:
        log.info("held-out acceptance length: %.3f (step %d)", *reversed(keeper.best))
    return 0


def _describe(setup: Setup) -> None:
    optim = setup.config.optim
    plan, spec, devices = setup.plan, setup.plan.spec, setup.placement.drafter
    log.info(
        "recipe: %s with %s weights; %s at %g, %s; %d steps of %d packs",
        *("+".join(dict(plan.objective.terms)), plan.objective.weighting, optim.name, optim.lr),
        *(optim.schedule, setup.config.train.steps, setup.config.train.packs_per_step),
    )
    if plan.precision == "fp8" and not plan.fp8_head:
        log.info("precision: this loss needs finer logits than fp8's, so the head runs in bf16")
    size, replicas = weight_count(plan), setup.placement.replicas
    log.info(
        "drafter: %d layers, %.1fM weights, block %d, taps %s, mask token %d",
        *(len(spec.windows), size / 1e6, spec.block_size, list(spec.target_layers)),
        spec.mask_token_id,
    )
    log.info(
        "devices: drafter on %d x %s in %s, attention=%s; target on %s in %s",
        *(len(devices), devices[0].device_kind, plan.precision, plan.backend),
        *(f"GPUs {replicas}" if replicas[0] else "cpu", setup.config.target.dtype),
    )


def _initial_state(setup: Setup, mesh: Mesh, saved: Saved | None) -> state.State:
    plan = setup.plan
    if saved:
        return state.state_from_host(plan, mesh, saved.arrays)
    if setup.warm_start:
        return state.new_state(plan, mesh, state.place_masters(setup.warm_start.weights, mesh))
    masters = state.random_masters(plan.spec, setup.config.train.seed, mesh)
    return state.new_state(plan, mesh, masters)
