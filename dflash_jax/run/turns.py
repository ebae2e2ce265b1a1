"""Writing that can pause, so that it takes turns with training."""

import contextlib
import dataclasses
import math
import threading
from collections.abc import Callable, Generator
from pathlib import Path

from dflash_jax.generation import job as generation
from dflash_jax.generation.capture import Capture
from dflash_jax.generation.chats import Result
from dflash_jax.generation.deadline import Deadline
from dflash_jax.logs import log
from dflash_jax.planning.feature_cache import DECODER_SHARE, LEAST_WINDOW, packs_within
from dflash_jax.run.job import Job
from dflash_jax.run.session import Session
from dflash_jax.run.spare import memory_for_features, spare_on_gpus
from dflash_jax.run.writing import Replicas, job_of, load_for_writing, writer_for
from dflash_jax.target.isolation import release_memory
from dflash_jax.target.load import DTYPES, Target, dtype_for


@dataclasses.dataclass
class PausedWriting:
    """Writing that goes on, a chat at a time, whenever training needs more.

    Attributes:
        head_bytes: of the file, which the token store holds.
        pack_seconds: that the chats of a pack take.
        affordable: the further packs that the time's share for writing allows.
        rows: of the whole job.
        results: None if writing is over.
        conclude: is called once it is.
    """

    path: Path
    head_bytes: int = 0
    pack_seconds: float = 0.0
    affordable: float = 0.0
    rows: float = 0.0
    results: Generator[Result, None, None] | None = None
    deadline: Deadline = dataclasses.field(default_factory=Deadline)
    conclude: Callable[[], None] = lambda: None
    _lock: threading.Lock = dataclasses.field(default_factory=threading.Lock)

    def write_chat(self) -> bool:
        with self._lock:
            if self.results and next(self.results, None) is None:
                self.results = None
                self.conclude()
            return self.results is not None

    def wind_up(self) -> None:
        self.deadline.at = -math.inf

    def close(self) -> None:
        """From any thread. A later start writes the chats that were under way."""
        results, self.results = self.results, None
        with self._lock:
            if results:
                results.close()


def load_writers(
    job: Job, session: Session, captures: bool
) -> tuple[Replicas, Capture | None, int]:
    """Also returns the tokens whose features the memory holds."""
    config, placement = job.config, session.placement
    if config.answering_servers:
        return Replicas(), None, 0
    session.clock.begin("loading the target")
    if not captures:
        return load_for_writing(config, job.info), None, 0
    dtype = dtype_for(config.target, placement.on_gpu)
    replicas = {tuple(gpus): Target.load(job.info, gpus, dtype) for gpus in placement.replicas}
    run = job.likely_run(placement.hardware)
    release_memory()
    spare = spare_on_gpus(run, placement)
    for_decoder = DECODER_SHARE * min(spare.values(), default=math.inf)
    kept = memory_for_features(run, {gpu: int(x - for_decoder) for gpu, x in spare.items()})
    packs = packs_within(kept.total_bytes, run.plan, DTYPES[dtype].itemsize)
    if packs < LEAST_WINDOW and not config.data.reuse_window:
        log.info("features: memory holds those of only %d packs, so they are computed later", packs)
        return replicas, None, 0
    room = (config.data.reuse_window or packs) * run.plan.tokens
    return replicas, Capture(kept, run.plan.taps, job.reach, for_decoder, session.clock.now), room


def open_writing(
    job: Job,
    replicas: Replicas,
    capture: Capture | None,
    deadline: Deadline,
    session: Session,
    stack: contextlib.ExitStack,
) -> tuple[generation.Job, PausedWriting]:
    """Nothing is written before the first chat is asked for."""
    config, path, given = job.config, job.folder.chats, job.request.prompts
    writing = stack.enter_context(job_of(config, job.info, given, path, shuffled=True))
    writing.journal.keeps_order = bool(job.decisions.head_bytes)

    def conclude() -> None:
        rows = writing.conclude(deadline).rows
        if writing.journal.keeps_order:
            session.decisions.record(written=rows)

    longest = job.info.lengths(config.data).max_length
    results = writing.write(
        writer_for(config, job.info, longest, lambda: replicas, capture), deadline
    )
    paused = PausedWriting(path, rows=writing.total, results=results, deadline=deadline)
    paused.conclude = conclude
    stack.callback(paused.close)
    return writing, paused


def pause(
    job: Job, writing: generation.Job, paused: PausedWriting, seconds: float, session: Session
) -> None:
    """`seconds` are those of one token of a chat."""
    writing.journal.keeps_order = True
    paused.head_bytes = paused.path.stat().st_size
    paused.pack_seconds = job.info.lengths(job.config.data).pack_tokens * seconds
    paused.affordable, paused.deadline.at = paused.deadline.left / paused.pack_seconds, math.inf
    session.decisions.record(head_bytes=paused.head_bytes, pack_seconds=paused.pack_seconds)
    log.info(
        f"features: those of {writing.journal.rows:,} chats fill the memory, so the rest are "
        f"written in turns with training, at about {1 / seconds:,.0f} tokens/s"
    )
