"""The stage that makes the folder this run's, and opens all that training writes into it."""

import contextlib
import uuid
from collections.abc import Iterator, Sequence
from typing import Any

from dflash_jax.config.stored import data_notes, write_stored
from dflash_jax.errors import Stalled
from dflash_jax.features.any_target import AnyTarget
from dflash_jax.formats.checkpoints import CheckpointRecord
from dflash_jax.formats.engine import target_rows_for
from dflash_jax.run.checkpointer import Checkpointer
from dflash_jax.run.loop.validation import Validation
from dflash_jax.run.metrics import MetricsLog, Wandb
from dflash_jax.run.outputs import Outputs
from dflash_jax.run.report import write_report
from dflash_jax.run.session import Session
from dflash_jax.run.stages.features import Features
from dflash_jax.run.stages.tokens import TrainingData
from dflash_jax.run.start import Start
from dflash_jax.settings.resolve import ResolvedRun


def claim_folder(run: ResolvedRun, data: TrainingData, start: Start, session: Session) -> None:
    """Makes the folder this run's, once its data and its target have passed their checks."""
    session.cluster.barrier()  # all have read the stored config before the first host replaces it
    if session.cluster.is_leader and not start.record:
        session.folder.set_export_aside()
    _store_settings(run, data, session)


@contextlib.contextmanager
def open_outputs(
    run: ResolvedRun,
    data: TrainingData,
    start: Start,
    target: AnyTarget,
    features: Features,
    validation: Validation | None,
    session: Session,
) -> Iterator[Outputs]:
    folder, cluster, plan = session.folder, session.cluster, run.plan
    if run.schedule_knots:  # the clock may only just have decided them
        _store_settings(run, data, session)
    record = _record(start.record or CheckpointRecord(step=0), target, data)
    rows = target_rows_for(
        plan.spec, plan.dtype, *(x.addressable_data(0) for x in features.matrices)
    )

    def notes() -> dict[str, Any]:
        caveats = {"caveats": features.caveats} if features.caveats else {}
        return data_notes(run.config, data.counts) | caveats

    checkpointer = Checkpointer(run, folder, cluster, record, bool(start.record), rows, notes)

    def report(run: ResolvedRun, forecast: Sequence[str]) -> None:
        if cluster.is_leader:
            shown = run.stored_config(), data.encoder, validation, session.clock
            found = checkpointer.start(run), checkpointer.best, checkpointer.gains
            checkpointer.in_background(
                write_report, folder, *shown, *found, features.caveats, forecast
            )

    with contextlib.ExitStack() as stack:
        stack.push(lambda kind, *_: checkpointer.close(wait=kind is not Stalled))
        metrics = None
        if cluster.is_leader:
            wandb = Wandb(run.stored_config(), str(record.wandb_id), folder.path)
            stack.enter_context(wandb)
            metrics = MetricsLog(folder.metrics, start.step if start.record else None, wandb)
        yield Outputs(
            checkpointer,
            metrics,
            lambda run: _store_settings(run, data, session),
            report,
            features.caveats,
        )


def _store_settings(run: ResolvedRun, data: TrainingData, session: Session) -> None:
    """Stores what the run needs to resume. Undecided steps are not stored."""
    if run.steps_undecided or not session.cluster.is_leader:
        return
    if run.schedule_knots:
        knots, minutes = list(run.schedule_knots), run.config.train.minutes
        session.decisions.record(
            schedule_knots=knots, minutes=minutes, epochs=run.epochs, evaluations=run.evaluations
        )
    write_stored(session.folder.config, run.stored_config(), len(data.corpus.held_out))


def _record(before: CheckpointRecord, target: AnyTarget, data: TrainingData) -> CheckpointRecord:
    return CheckpointRecord(
        step=before.step,
        skipped_steps=before.skipped_steps,
        target=target.fingerprint or before.target,
        target_checksum=target.checksum or before.target_checksum,
        target_matrices=target.matrices_checksum,
        target_config=target.info.behaviour,
        data=data.corpus.store.fingerprint,
        data_rules=data.corpus.store.rules,
        kept_out=data.corpus.kept_out,
        evaluation=data.evaluation,
        first_evaluation=before.first_evaluation if before.step else data.evaluation,
        wandb_id=before.wandb_id or uuid.uuid4().hex[:12],
    )
