"""The process as the command line runs it: what it shows, its signals, and how it ends."""

import contextlib
import faulthandler
import functools
import logging
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
from typing import IO, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

from dflash_jax import frontend
from dflash_jax.errors import FREE_THE_GPU, Terminated, UserError, first_line, lacks_memory
from dflash_jax.frontend import Advance, Frontend
from dflash_jax.logs import logging_to, printable, public_logger
from dflash_jax.runtime.cluster import Cluster

_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)


@contextlib.contextmanager
def running(logs_to_stderr: bool = False) -> Iterator[None]:
    """Show log lines, and turn what the user can fix into one line and exit status 1."""
    _console.stderr = logs_to_stderr
    _ignore_abandoned_arrays()
    try:
        with _showing_logs(), frontend.using(_Terminal()):
            yield
    except (UserError, OSError) as error:
        _print_error(str(error))
        raise typer.Exit(1) from None
    except KeyboardInterrupt as interrupt:
        number = signal.SIGTERM if isinstance(interrupt, Terminated) else signal.SIGINT
        raise typer.Exit(128 + number) from None
    except RuntimeError as error:
        if not lacks_memory(error):
            raise
        _print_error(
            f"Out of memory: {first_line(error).rstrip('.')}. {FREE_THE_GPU} Or lower "
            "generate.concurrency, or raise target.gpus_per_replica."
        )
        raise typer.Exit(1) from None


@contextlib.contextmanager
def leaving_promptly(cluster: Cluster) -> Iterator[None]:
    """At a normal exit JAX waits minutes for the other processes, which wait for this one."""
    try:
        yield
    except Exception as error:
        if cluster.processes > 1:
            frontend.current().abort(f"process {cluster.index}: {first_line(error)}")
        raise


def show_marked(title: str, pieces: Iterable[tuple[str, bool]]) -> None:
    """Text with some pieces in ⟦brackets⟧, and on a terminal in green."""
    parts = (
        (f"⟦{printable(piece)}⟧", "green") if marked else printable(piece)
        for piece, marked in pieces
    )
    _console.print(Text.assemble((f"--- {title}\n", "bold"), *parts))


def _print_error(message: str) -> None:
    print(f"error: {printable(message)}", file=sys.stderr, flush=True)


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # the command line itself reports the error that ends it
            _console.print(self.format(record))


@functools.cache
def _ignore_abandoned_arrays() -> None:
    """When one array of a checkpoint fails, Orbax raises and closes its event loop on the others.

    Each of those would print a traceback whenever it ends, so this lasts until the process does.
    """
    report = sys.unraisablehook

    def hook(unraisable: "sys.UnraisableHookArgs") -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            report(unraisable)

    sys.unraisablehook = hook
    logging.getLogger("asyncio").setLevel(logging.CRITICAL)


@contextlib.contextmanager
def _showing_logs() -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        undo.callback(public_logger.setLevel, public_logger.level)
        undo.callback(setattr, public_logger, "propagate", public_logger.propagate)
        public_logger.setLevel(logging.INFO)
        public_logger.propagate = False  # some libraries give the root logger a handler
        with logging_to(_Handler(), public_logger):
            yield


class _Terminal(Frontend):
    @contextlib.contextmanager
    def progress(self, task: str, total: float, done: float, logged: bool) -> Iterator[Advance]:
        if not _console.is_terminal:
            with super().progress(task, total, done, logged) as advance:
                yield advance
            return
        with Progress(
            TextColumn(task, markup=False),
            BarColumn(),
            TaskProgressColumn(),
            TimeRemainingColumn(),
            TextColumn("left"),
            console=_console,
            transient=True,
        ) as bar:
            handle = bar.add_task(task, total=total, completed=int(done))
            yield lambda amount: bar.advance(handle, amount)

    @contextlib.contextmanager
    def recording_crashes(self, file: IO[str]) -> Iterator[None]:
        with contextlib.ExitStack() as undo:
            if not faulthandler.is_enabled():
                faulthandler.enable(file)
                undo.callback(faulthandler.disable)
            yield

    @contextlib.contextmanager
    def catching_termination(self) -> Iterator[None]:
        def terminate(number: int, frame: Any) -> None:
            signal.signal(number, signal.SIG_IGN)  # schedulers and launchers may repeat it
            raise Terminated

        def raise_again(lost: Any, usual: Any = sys.unraisablehook) -> None:
            """Python discards what is raised in a finalizer, or in JAX's hook on its collector."""
            if not isinstance(lost.exc_value, KeyboardInterrupt):
                return usual(lost)
            number = signal.SIGTERM if isinstance(lost.exc_value, Terminated) else signal.SIGINT
            signal.signal(number, handlers[number])
            threading.Timer(0.05, os.kill, (os.getpid(), number)).start()

        # Ctrl-C is named too, since a shell has its background jobs ignore it.
        handlers = {signal.SIGTERM: terminate, signal.SIGINT: signal.default_int_handler}
        if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
            handlers[signal.SIGHUP] = terminate
        with contextlib.ExitStack() as undo:
            if threading.current_thread() is threading.main_thread():
                for number, handler in handlers.items():
                    undo.callback(signal.signal, number, signal.signal(number, handler))
                undo.callback(setattr, sys, "unraisablehook", sys.unraisablehook)
                sys.unraisablehook = raise_again
            yield

    def set_deadline(self, seconds: float | None, file: IO[str]) -> None:
        if seconds is None:
            faulthandler.cancel_dump_traceback_later()
        else:
            faulthandler.dump_traceback_later(seconds, exit=True, file=file)

    def abort(self, message: str, status: int = 1) -> None:
        _print_error(message)
        os._exit(status)  # anything gentler would wait for the thread that is stuck
