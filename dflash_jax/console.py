"""What the user sees: log lines, and a progress bar on a terminal."""

import contextlib
import logging
import time
from collections.abc import Callable, Iterable, Iterator

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn, TimeRemainingColumn
from rich.text import Text

log = logging.getLogger("dflash_jax")

_console = Console(markup=False, highlight=False, emoji=False, soft_wrap=True)
_PLAIN_INTERVAL = 30.0  # seconds between progress lines in a pipe


def printable(text: str) -> str:
    """`text` with its control characters escaped, so that data cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else ascii(c)[1:-1] for c in text)


def show_marked(title: str, pieces: Iterable[tuple[str, bool]]) -> None:
    """Text with some pieces in ⟦brackets⟧, and on a terminal in green."""
    parts = (
        (f"⟦{printable(piece)}⟧", "green") if marked else printable(piece)
        for piece, marked in pieces
    )
    _console.print(Text.assemble((f"--- {title}\n", "bold"), *parts))


class Formatter(logging.Formatter):
    def format(self, record: logging.LogRecord) -> str:
        level = f"{record.levelname.lower()}: " if record.levelno > logging.INFO else ""
        return printable(level + super().format(record))


class _Handler(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno < logging.ERROR:  # the command line itself reports the error that ends it
            _console.print(self.format(record))


@contextlib.contextmanager
def showing_logs(to_stderr: bool = False) -> Iterator[None]:
    _console.stderr = to_stderr
    with logging_to(_Handler()):
        yield


@contextlib.contextmanager
def logging_to(handler: logging.Handler) -> Iterator[None]:
    handler.setFormatter(Formatter())
    log.setLevel(logging.INFO)
    log.propagate = False  # some libraries give the root logger a handler
    log.addHandler(handler)
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.propagate = not log.handlers
        handler.close()


@contextlib.contextmanager
def progress(
    task: str, total: float, done: int = 0, plain: bool = True
) -> Iterator[Callable[[float], None]]:
    """Yields `advance(amount)`. A terminal gets a bar, and a pipe a rare line if `plain`."""
    columns = TextColumn(task, markup=False), BarColumn(), TaskProgressColumn()
    left = TimeRemainingColumn(), TextColumn("left")
    bar = Progress(*columns, *left, console=_console, transient=True)
    handle = bar.add_task(task, total=total, completed=done)
    reported = time.monotonic()

    def advance(amount: float) -> None:
        nonlocal reported
        bar.advance(handle, amount)
        if plain and not _console.is_terminal and time.monotonic() - reported > _PLAIN_INTERVAL:
            reported = time.monotonic()
            log.info("%s: %.0f%%", task, bar.tasks[0].percentage)

    with bar if _console.is_terminal else contextlib.nullcontext():
        yield advance
