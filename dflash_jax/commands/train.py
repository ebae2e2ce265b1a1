"""`train`: the stages of a run, in order. Each is a file in `run/stages/`."""

import contextlib
import functools
from collections.abc import Callable

from dflash_jax.run.clock import Clock
from dflash_jax.run.loop.batches import Batches
from dflash_jax.run.loop.trainer import Trainer
from dflash_jax.run.placement import find_machine, place
from dflash_jax.run.request import RunRequest
from dflash_jax.run.result import TrainedRun
from dflash_jax.run.session import open_session
from dflash_jax.run.stages.chats import writing_chats
from dflash_jax.run.stages.conclusion import conclude
from dflash_jax.run.stages.drills import drill
from dflash_jax.run.stages.features import open_features
from dflash_jax.run.stages.memory import divide_memory
from dflash_jax.run.stages.outputs import claim_folder, open_outputs
from dflash_jax.run.stages.programs import compiling
from dflash_jax.run.stages.resolution import resolve_run, warn_of_settings
from dflash_jax.run.stages.schedule import decide_steps
from dflash_jax.run.stages.settle import refuse_spent_minutes, settle
from dflash_jax.run.stages.target import connect_servers, download_ahead, open_target
from dflash_jax.run.stages.tokens import tokenized
from dflash_jax.run.start import find_start
from dflash_jax.runtime.cluster import Cluster
from dflash_jax.runtime.isolation import library_defaults
from dflash_jax.runtime.logfile import holding_back
from dflash_jax.target.info import target_of


@library_defaults()
def train(
    request: RunRequest, cluster: Cluster, started: float, now: Callable[[], float]
) -> TrainedRun:
    """`now` gives the time, and `started` is that at which the command began."""
    with contextlib.ExitStack() as stack:
        with holding_back() as early_log:  # nothing is written until the settings are known to work
            info = target_of(request.config.target)
            started += download_ahead(request.config, info, now)
            job = settle(request, info, find_machine(request.config, cluster))
            placement = place(job.config, job.info, cluster, job.existing)
            served = stack.enter_context(connect_servers(job, placement))
        minutes, spent = job.config.train.minutes, job.decisions.spent
        clock = Clock(now, started, minutes, spent, resumed=bool(job.earlier))
        refuse_spent_minutes(job, clock)
        session = stack.enter_context(open_session(job, cluster, placement, clock, early_log))

        warn_of_settings(job, placement)
        start = find_start(job)
        compilation = stack.enter_context(compiling(job, placement))
        written = stack.enter_context(writing_chats(job, start.step, session))
        data = stack.enter_context(tokenized(job, written, start.record, session))
        run = resolve_run(job, written, data, start, session)

        compilation.begin(run)
        replicas = open_target(run, data, start, served or written.replicas, session)
        memory = divide_memory(run, written, data, start, session)
        claim_folder(run := memory.run, data, start, session)
        features = open_features(memory, data, start, replicas, session)
        programs = compilation.finish(run, features, session)
        start, refreshers = drill(
            job, run, data.corpus.stream, start, features, programs.step, session
        )
        supplied = data.stream, features.sources, features.kept, placement.mesh
        batches_of = functools.partial(Batches, *supplied, refreshers=refreshers)
        scheduled = decide_steps(job, run, data.stream, start, programs, batches_of, session)

        run, validation = scheduled.run, programs.validation
        outputs = stack.enter_context(
            open_outputs(run, data, start, replicas[0], features, validation, session)
        )
        batches = batches_of(run, start.step)
        trained = Trainer(scheduled, start, programs, batches, outputs, session).train()
        ended = job, data, trained, start, validation, outputs, session
        return session.supervised(lambda: conclude(*ended))
