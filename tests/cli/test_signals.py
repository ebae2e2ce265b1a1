"""Signals that ask a command to end."""

import signal
import sys
import time

import pytest

from dflash_jax.cli.terminal import _Terminal
from dflash_jax.errors import Terminated


@pytest.mark.parametrize(
    "number, raised", [(signal.SIGTERM, Terminated), (signal.SIGINT, KeyboardInterrupt)]
)
def test_one_that_arrives_in_a_finalizer_is_not_lost(number, raised):
    class Interrupted:
        def __del__(self):
            signal.raise_signal(number)

    before = sys.unraisablehook, signal.getsignal(number)
    with pytest.raises(KeyboardInterrupt) as caught, _Terminal().catching_termination():
        Interrupted()
        time.sleep(20)
    assert caught.type is raised
    assert (sys.unraisablehook, signal.getsignal(number)) == before
