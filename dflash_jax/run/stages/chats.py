"""The stage in which the target writes the chats that the run trains on, if it has to.

The features that its decoder computes are kept. If they fill the memory before all is written,
writing pauses, and goes on in turns with training.
"""

import contextlib
import dataclasses
import math
from collections.abc import Iterator
from typing import NamedTuple

from dflash_jax.config.keys import Settings
from dflash_jax.errors import UserError
from dflash_jax.generation import job as generation
from dflash_jax.generation.capture import Capture
from dflash_jax.generation.deadline import Deadline
from dflash_jax.generation.state import checked_state
from dflash_jax.run.clock import WRITING
from dflash_jax.run.job import Job
from dflash_jax.run.request import RunRequest
from dflash_jax.run.session import Session
from dflash_jax.run.turns import PausedWriting, load_writers, open_writing, pause
from dflash_jax.run.writing import Replicas
from dflash_jax.settings.resolve import decoder_supplies
from dflash_jax.target.isolation import release_memory

_LEAST_CHATS = 2  # one to train on, and one to hold out


class Written(NamedTuple):
    request: RunRequest  # with what the writing has decided
    replicas: Replicas  # those loaded for writing that training can use too
    capture: Capture | None = None
    paused: PausedWriting | None = None
    grown_at: int | None = None  # checkpoints up to this step were trained on fewer chats


@contextlib.contextmanager
def writing_chats(job: Job, step: int, session: Session) -> Iterator[Written]:
    """The first host writes them, unless an earlier start has. `step` is where the run stands."""
    if not job.request.writes:
        yield Written(job.request, Replicas())
        return
    if job.earlier or job.decisions.head_bytes:
        _check_unchanged(job)
    with contextlib.ExitStack() as stack:
        if job.decisions.head_bytes:
            yield _take_up(job, session, stack)
        else:
            yield _write_or_keep(job, step, session, stack)


def _write_or_keep(job: Job, step: int, session: Session, stack: contextlib.ExitStack) -> Written:
    request, decided = job.request, job.decisions
    written, rows = Written(request, Replicas()), decided.written
    grows = bool(job.earlier) and _is_to_grow(job)
    if session.cluster.is_leader and grows:
        session.decisions.record(grown_at=step)
        written, rows = _write(_with_room_to_grow(job), session, stack)
        if rows == decided.written:
            session.decisions.record(grown_at=decided.grown_at)
    elif session.cluster.is_leader and not job.earlier:
        if rows and decided.prompts == _prompts_of(job):
            checked_state(job.folder.chats, job.config, request.prompts)
        else:
            request.keep_rows()
            written, rows = _write(job, session, stack)
    if written.paused:
        return written
    rows = int(session.cluster.from_leader(rows or 0)) or job.config.generate.rows
    if not request.prompts:
        request = request.with_settings({"generate.rows": rows})
    grown_at = step if grows and rows != decided.written else decided.grown_at
    return written._replace(request=request, grown_at=grown_at)


def _prompts_of(job: Job) -> str | None:
    return job.request.prompts.content_hash() if job.request.prompts else None


def _is_to_grow(job: Job) -> bool:
    """Whether the run has got more minutes than it wrote for, or was killed as it wrote more."""
    decided, minutes = job.decisions, job.config.train.minutes
    was_killed = decided.grown_at is not None and decided.written is None
    return bool(minutes and (was_killed or minutes > (decided.writing_minutes or math.inf)))


def _with_room_to_grow(job: Job) -> Job:
    """Lifts the limits on the rows that the clock has set, and keeps the user's."""
    asked, fit = job.decisions.asked, job.decisions.fit
    limits: Settings = {"generate.rows": asked.get("generate.rows")}
    if fit and (rows := fit.settings.get("data.max_rows")):
        growth = (job.config.train.minutes or 0) / asked["train.minutes"]
        limits["data.max_rows"] = math.ceil(growth * rows)
    return dataclasses.replace(job, request=job.request.with_settings(limits))


def _check_unchanged(job: Job) -> None:
    decided = job.decisions
    if (decided.written or decided.head_bytes) and decided.prompts != _prompts_of(job):
        raise UserError(
            f"The run {job.folder.path} was trained on answers to other prompts than "
            f"{job.request.prompts or 'its own'}. Name another --out; drafter.init_from can build "
            "on it."
        )
    if not job.folder.chats.exists():
        raise UserError(f"{job.folder.chats} is gone. Restore it, or name another --out.")


def _write(job: Job, session: Session, stack: contextlib.ExitStack) -> tuple[Written, int]:
    """Writes until the rows, the time or the memory for their features run out."""
    asks_for_seen = job.request.settings.get("loss.vocabulary") == "seen"  # which needs all chats
    may_pause = decoder_supplies(job.config, session.cluster.processes)
    replicas, capture, room = load_writers(
        job, session, may_pause and not (job.earlier or asks_for_seen)
    )
    clock, least = session.clock, 2 * (job.config.data.eval_prompts or 1)
    clock.begin(WRITING)
    deadline, allowed = _deadline(job, session)
    writing, paused = open_writing(job, replicas, capture, deadline, session, stack)
    with generation.showing_progress(writing, deadline) as update:
        while paused.write_chat():
            update()
            is_full = capture and capture.tokens > room and writing.journal.rows > least
            if capture and is_full and writing.handled < writing.total and not deadline.has_passed:
                pause(job, writing, paused, capture.token_seconds, session)
                return Written(_paused_request(job, paused), replicas, capture, paused), 0
    stack.close()
    if (rows := writing.journal.rows) < _LEAST_CHATS and deadline.has_passed:
        session.decisions.record(written=None, writing_seconds=None, writing_minutes=None)
        raise UserError(
            f"The target wrote {rows} chats in the {allowed:.0f} s that its start left for "
            "that, too few to train on. Give more --minutes; what is written is kept."
        )
    session.decisions.record(written=rows)
    wanted = set(map(tuple, session.placement.replicas))  # any other GPUs are the drafter's
    for gpus in replicas.keys() - wanted:
        del replicas[gpus]
    release_memory()
    return Written(job.request, replicas, capture), rows


def _deadline(job: Job, session: Session) -> tuple[Deadline, float | None]:
    """Also returns the seconds that writing may take over all starts."""
    clock, train = session.clock, job.config.train
    so_far, allowed = clock.spent()[WRITING], job.decisions.writing_seconds
    if clock.is_limited and job.decisions.writing_minutes != train.minutes:
        share = train.writing_share
        more = share * clock.left if job.earlier else share * (clock.left + so_far) - so_far
        allowed = max(so_far + more, 1.0)
    session.decisions.record(
        prompts=job.decisions.prompts if job.earlier else _prompts_of(job),
        written=None,
        writing_seconds=allowed,
        writing_minutes=train.minutes,
    )
    return Deadline(clock.now() + allowed - so_far if allowed else math.inf, clock.now), allowed


def _paused_request(job: Job, paused: PausedWriting) -> RunRequest:
    """A softmax over the tokens of the first chats alone would never learn any other."""
    request = dataclasses.replace(job.request, head_bytes=paused.head_bytes)
    is_seen = job.config.loss.vocabulary == "seen"
    return request.with_settings({"loss.vocabulary": "sampled"}) if is_seen else request


def _take_up(job: Job, session: Session, stack: contextlib.ExitStack) -> Written:
    """An earlier start has paused its writing."""
    decided, config, train = job.decisions, job.config, job.config.train
    if config.data.feature_cache:
        raise UserError(
            f"The run {job.folder.path} trains on chats as they are written, so it cannot have "
            "data.feature_cache. Leave that out."
        )
    is_bounded = job.request.prompts or config.generate.rows or train.minutes or train.steps
    written = Written(job.request, Replicas(), paused=PausedWriting(job.folder.chats))
    if is_bounded and (decided.written is None or _is_to_grow(job)):
        if session.cluster.processes > 1:
            raise UserError(
                f"The run {job.folder.path} writes chats as it trains, which only one host can. "
                "Resume it on one."
            )
        growing = _with_room_to_grow(job) if train.minutes else job
        replicas, capture, _ = load_writers(growing, session, config.data.features_in_memory)
        session.decisions.record(written=None, writing_minutes=train.minutes)
        deadline = Deadline(now=session.clock.now)
        _, paused = open_writing(growing, replicas, capture, deadline, session, stack)
        written = Written(job.request, replicas, capture, paused)
    assert written.paused and decided.head_bytes
    paused = written.paused
    paused.head_bytes, paused.pack_seconds = decided.head_bytes, decided.pack_seconds
    left = (decided.writing_seconds or math.inf) - decided.spent.get(WRITING, 0.0)
    paused.affordable = max(left, 0) / max(paused.pack_seconds, 1e-9)
    return written._replace(request=_paused_request(job, paused))
