"""The first seconds of a run: cheap checks, before anything heavy is imported or written."""

import contextlib
import logging
import logging.handlers
import time

from dflash_jax import settings
from dflash_jax.console import log, logging_to
from dflash_jax.data.rows import find_file
from dflash_jax.errors import UserError
from dflash_jax.training.folder import RunFolder


def launch(given: settings.Settings) -> int:
    """Train, and return the exit status."""
    started = time.monotonic()
    if not given.get("out"):
        settings.require(settings.build(given))
    folder = RunFolder(given["out"])
    folder.check_usable()
    config = folder.configure(given)
    settings.require(config)
    find_file("data.path", config.data.path)
    if config.data.eval_path:
        find_file("data.eval_path", config.data.eval_path)

    # Lines printed before the folder is ours wait here for train.log.
    early = logging.handlers.BufferingHandler(10_000)
    with contextlib.ExitStack() as stack:
        with logging_to(early):
            from dflash_jax.training import run, setup

            prepared = setup.inspect(config, folder)
            records = list(early.buffer)
        stack.enter_context(folder.locked())
        file = logging.FileHandler(folder.log, encoding="utf-8")
        stack.enter_context(logging_to(file))
        for record in records:
            file.handle(record)
        try:
            return run.train(prepared, folder, started)
        except (UserError, OSError) as error:
            log.error("%s", error)
            raise
        except Exception as error:
            log.exception("the run failed")
            if "out of memory" in str(error).lower():
                raise UserError(
                    "Out of memory. Lower train.anchors, data.pack_tokens or train.packs_per_step, "
                    "set train.remat=true, or give the target and the drafter separate GPUs. "
                    f"Details are in {folder.log}."
                ) from None
            raise
