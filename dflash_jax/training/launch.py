"""The frame of a run: cheap checks first, then the folder, its log, and how a failure ends."""

import contextlib
import faulthandler
import logging
import logging.handlers
import os
import sys
import time
from collections.abc import Iterator
from typing import IO

from dflash_jax import settings
from dflash_jax.console import log, logging_to
from dflash_jax.data.sources import find_data
from dflash_jax.errors import UserError, first_line
from dflash_jax.training.cluster import Cluster
from dflash_jax.training.folder import RunFolder
from dflash_jax.training.watchdog import Watchdog, dump_stacks


def launch(given: settings.Settings) -> int:
    """Train, and return the exit status."""
    started = time.monotonic()
    if not given.get("out"):
        settings.require(settings.build(given))
    folder = RunFolder(given["out"])
    folder.check_usable()
    config = folder.configure(given)
    settings.require(config)
    find_data("data.path", config.data.path)
    if config.data.eval_path:
        find_data("data.eval_path", config.data.eval_path)
    team = Cluster.from_environment()

    with contextlib.ExitStack() as stack:
        stack.enter_context(_leaving_promptly(team))
        # Lines printed before the folder is ours wait here for train.log.
        with logging_to(early := logging.handlers.BufferingHandler(10_000)):
            from dflash_jax.training import run, setup

            prepared = setup.inspect(config, folder, team)
            records = list(early.buffer)
        if team.leads:
            stack.enter_context(folder.locked())
        team.meet()
        file = stack.enter_context(_logging_to_file(folder, team, records))
        watchdog = Watchdog(file, folder.path / ".alive", team)
        with watchdog.watching(), _recording_failure(file):
            return run.train(prepared, folder, watchdog, started)


@contextlib.contextmanager
def _logging_to_file(
    folder: RunFolder, team: Cluster, earlier: list[logging.LogRecord]
) -> Iterator[IO[str]]:
    """Other processes than the leader add only their errors to train.log."""
    folder.path.mkdir(parents=True, exist_ok=True)
    with folder.log.open("a", encoding="utf-8") as file:
        handler = logging.StreamHandler(file)
        handler.addFilter(lambda record: team.leads or record.levelno >= logging.ERROR)
        with logging_to(handler), contextlib.ExitStack() as undo:
            for record in earlier:
                handler.handle(record)
            if not faulthandler.is_enabled():  # a crash in native code leaves its stacks too
                faulthandler.enable(file)
                undo.callback(faulthandler.disable)
            yield file


@contextlib.contextmanager
def _recording_failure(file: IO[str]) -> Iterator[None]:
    try:
        yield
    except (UserError, OSError) as error:
        log.error("%s", error)
        if isinstance(error, OSError):
            dump_stacks(file)
        raise
    except Exception as error:
        log.exception("the run failed")
        dump_stacks(file)
        if "out of memory" in str(error).lower():
            raise UserError(
                "Out of memory. Lower train.anchors, data.pack_tokens or train.packs_per_step, set "
                "train.remat=true, or give the target and the drafter separate GPUs. `dflash-jax "
                "plan` shows what a run needs."
            ) from None
        raise


@contextlib.contextmanager
def _leaving_promptly(team: Cluster) -> Iterator[None]:
    """At a normal exit JAX waits minutes for the other processes, which wait for this one."""
    try:
        yield
    except Exception as error:
        if team.processes > 1:
            print(f"error: process {team.index}: {first_line(error)}", file=sys.stderr, flush=True)
            os._exit(1)
        raise
