"""What the package leaves to the program that calls it: progress bars, signals and exits.

`Frontend` is what a Python caller gets: log lines, and a process that is left alone. The command
line puts its own in place.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import IO

from dflash_jax.logs import duration, log

Advance = Callable[[float], None]

_PROGRESS_INTERVAL = 10.0  # seconds between progress lines


class Frontend:
    @contextlib.contextmanager
    def progress(self, task: str, total: float, done: float, logged: bool) -> Iterator[Advance]:
        reported = time.monotonic()
        first: tuple[float, float] | None = None  # the first line's time and amount

        def advance(amount: float) -> None:
            nonlocal done, reported, first
            done += amount
            if logged and time.monotonic() - reported > _PROGRESS_INTERVAL:
                reported = time.monotonic()
                began, before = first = first or (reported, done)  # the start is no guide
                line = f"{task}: {done / max(total, 1):.0%}"
                if done > before:
                    left = (reported - began) * max(total - done, 0) / (done - before)
                    line += f", {duration(left)} left"
                log.info("%s", line)

        yield advance

    def recording_crashes(self, file: IO[str]) -> contextlib.AbstractContextManager[None]:
        """Within this, a crash in native code may write its stacks to `file`."""
        return contextlib.nullcontext()

    def catching_termination(self) -> contextlib.AbstractContextManager[None]:
        """Within this, a request to end the process may raise `Terminated` in the main thread."""
        return contextlib.nullcontext()

    def set_deadline(self, seconds: float | None, file: IO[str]) -> None:
        """The process counts as frozen unless this is called again in time. None cancels."""

    def abort(self, message: str, status: int = 1) -> None:
        """The run cannot be wound up, since one of its threads does not return."""


_current = Frontend()


def current() -> Frontend:
    return _current


@contextlib.contextmanager
def using(frontend: Frontend) -> Iterator[None]:
    global _current
    before, _current = _current, frontend
    try:
        yield
    finally:
        _current = before


def progress(
    task: str, total: float, done: float = 0, logged: bool = True
) -> contextlib.AbstractContextManager[Advance]:
    """Yields `advance(amount)`. Where no bar is shown, `logged` asks for a rare log line."""
    return _current.progress(task, total, done, logged)
