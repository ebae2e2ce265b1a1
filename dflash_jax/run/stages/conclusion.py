"""The last stage: the export gets its estimated speed-up, and the run says what it has achieved."""

import dataclasses

from dflash_jax.errors import Terminated
from dflash_jax.features.sources import WatchedFeatures
from dflash_jax.formats.engine import read_export
from dflash_jax.formats.gain import Gain
from dflash_jax.logs import log
from dflash_jax.planning.gpus import found_gpu
from dflash_jax.run.checkpointer import Best, Checkpointer
from dflash_jax.run.clock import SAVING
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.job import Job
from dflash_jax.run.loop.trainer import Trained
from dflash_jax.run.loop.validation import HeldOut, Validation
from dflash_jax.run.metrics import read_metrics
from dflash_jax.run.outlook import outlook
from dflash_jax.run.outputs import Outputs
from dflash_jax.run.report import beside_the_start
from dflash_jax.run.result import TrainedRun
from dflash_jax.run.session import Session
from dflash_jax.run.stages.tokens import TrainingData
from dflash_jax.run.start import Start
from dflash_jax.settings.sizes import engine_if_known


def conclude(
    job: Job,
    data: TrainingData,
    trained: Trained,
    start: Start,
    validation: Validation | None,
    outputs: Outputs,
    session: Session,
) -> TrainedRun:
    run, checkpointer, folder = trained.run, outputs.checkpointer, session.folder
    best, has_changed = checkpointer.best, start.step < run.steps
    if validation and best and not checkpointer.gains:
        session.clock.begin("measuring each number of tokens")
        if gains := _estimate_gains(trained, validation, checkpointer, session):
            checkpointer.note_gains(run, gains)
            has_changed = True
    session.clock.switch(SAVING)
    forecast = outlook(job, run, best, data.counts, session)
    if has_changed:
        outputs.report(run, forecast)
    outputs.wait(session)
    if has_changed:
        session.decisions.record()

    log.info("exported to %s after %.0f s", folder.export, session.clock.elapsed)
    first = checkpointer.start(run) if best else None
    if best and best.step == 0 < run.steps:
        _warn_of_no_progress(best, folder)
    for sentence in forecast:
        log.info("%s", sentence)
    for gain in checkpointer.gains:
        _describe_gain(gain)
    if checkpointer.gains:
        log.info(
            "`dflash-jax tune` measures that in vLLM, and `eval --card` estimates for other GPUs."
        )
    if best:
        for caveat in outputs.caveats:
            log.info("note: %s", caveat)
        for requests, old, new in beside_the_start(first, best):
            log.info(
                f"held-out τ {requests}: the starting drafter {old:.3f}, this one {new:.3f} "
                f"({new / old - 1:+.1%})"
            )
        if sampled := best.sampled:
            log.info("held-out τ %s: %.3f", sampled.condition, sampled.accept_length)
        log.info(
            f"held-out acceptance length: {best.accept_length:.3f} (step {best.step}), for "
            f"{run.sampler.at(0).requests}"
        )
    return TrainedRun(
        path=folder.path,
        export=folder.export,
        step=run.steps,
        accept_length=best.accept_length if best else None,
        sampled_accept_length=best.sampled.accept_length if best and best.sampled else None,
        start_accept_length=first.accept_length if first else None,
        best_step=best.step if best else run.steps,
    )


def _estimate_gains(
    trained: Trained, validation: Validation, checkpointer: Checkpointer, session: Session
) -> list[Gain]:
    (run, weights), hardware = trained, session.placement.hardware
    name, gpu = found_gpu(hardware.chip.name if hardware.on_gpu else None)
    if not (engine := engine_if_known(run.target, run.plan.spec, gpu, validation.held_out.context)):
        return []
    if checkpointer.best and checkpointer.best.step != run.steps:
        checkpointer.wait()
        exported = read_export(session.folder.export).weights
        weights = {key: exported[key].astype(run.plan.dtype) for key in weights}  # type: ignore[misc]

    def heed_a_signal() -> None:
        """One of several processes cannot stop by itself."""
        session.watchdog.beat()
        if session.stop.is_set() and session.cluster.processes == 1:
            log.info("stopped after the last step; the same command estimates the speed-up")
            raise Terminated

    def gain(held_out: HeldOut) -> Gain:
        watched = held_out._replace(features=WatchedFeatures(held_out.features, heed_a_signal))
        serving = dataclasses.replace(
            engine, context=held_out.context, sampler=held_out.replay.sampler
        )
        return serving.gain(name, validation.by_tokens(weights, watched))

    return [gain(each) for each in (validation.held_out, validation.held_out.sampled) if each]


def _warn_of_no_progress(best: Best, folder: RunFolder) -> None:
    key = "eval_sampled_accept_length" if best.sampled else "eval_accept_length"
    *_, last = filter(None, (row.get(key) for row in read_metrics(folder.metrics)))
    log.warning(
        f"training did not help: the acceptance length went from {best.as_served:.3f} "
        f"to {last:.3f}, so the export is the starting drafter"
    )


def _describe_gain(gain: Gain) -> None:
    lengths = " ".join(f"{at.tokens}:{at.accept_length:.2f}" for at in gain.by_tokens)
    log.info("%s, by requests at once: %s", gain.heading, gain.figures)
    log.info("  acceptance length by speculative tokens: %s", lengths)
    log.info("  %s", gain.verdict)
