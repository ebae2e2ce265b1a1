"""Compiling JAX programs on other threads while the main one is busy with the target.

For a 1.7B target that hides half a minute, a quarter of the training in a run of five minutes.
"""

import concurrent.futures
from collections.abc import Callable
from typing import Any, TypeVar

import tenacity

from dflash_jax.logs import log

T = TypeVar("T")


class Compilers(concurrent.futures.ThreadPoolExecutor):
    """XLA hands the C environment to ptxas without a lock, and torch sets variables as it compiles.

    A launch at that moment fails, so it is tried again.
    """

    def __init__(self) -> None:
        super().__init__(3, "compile")

    def __exit__(self, *failure: object) -> None:
        self.shutdown(cancel_futures=True)

    def start(
        self,
        build: Callable[..., T],
        *arguments: Any,
        after: concurrent.futures.Future[Any] | None = None,
    ) -> concurrent.futures.Future[T]:
        retrying = tenacity.Retrying(
            retry=tenacity.retry_if_exception_message(match="INTERNAL: Failed to launch"),
            stop=tenacity.stop_after_attempt(3),
            before_sleep=lambda _: log.info("a compiler did not launch, and is tried again"),
            reraise=True,
        )

        def in_turn() -> T:
            concurrent.futures.wait([after] if after else [])
            return retrying(build, *arguments)

        return self.submit(in_turn)
