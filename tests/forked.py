"""The command line in a process of its own, forked from a server that has done the imports."""

import atexit
import functools
import multiprocessing
import os
import resource
import signal
import sys
import time
import warnings

_SERVER = multiprocessing.get_context("forkserver")
_SERVER.set_forkserver_preload(
    [
        "dflash_jax.commands.train",
        "dflash_jax.plots.report",
        "orbax.checkpoint.experimental.v1",
        "transformers.models.qwen3.modeling_qwen3",
        "accelerate",
    ]
)


class Forked:
    """Its output goes to the file `log`. `prepare` is called in it first, and may plant a fault."""

    def __init__(self, words, log, variables=None, prepare=None):
        env = dict(os.environ) | (variables or {})
        self.log = log
        self._process = _SERVER.Process(target=_run, args=(words, log, env, prepare))
        self._process.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._process.kill()
        self._process.join()

    @property
    def is_running(self):
        return self._process.is_alive()

    def send(self, number):
        os.kill(self._process.pid, number)

    def wait(self, seconds=180):
        self._process.join(seconds)
        assert not self.is_running, self.log.read_text()
        return self._process.exitcode

    def wait_until(self, has_happened):
        while not has_happened():
            assert self.is_running, self.log.read_text()
            time.sleep(0.002)


def _run(words, log, env, prepare):
    import jax
    from jax._src import xla_bridge

    os.environ.update(env)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    with log.open("w") as file:
        os.dup2(file.fileno(), 1)
        os.dup2(file.fileno(), 2)
    jax.config.update("jax_num_cpu_devices", int(env["JAX_NUM_CPU_DEVICES"]))
    # Left alone, Gloo listens on whatever address the host's name has.
    library = xla_bridge.xla_client._xla
    library.make_gloo_tcp_collectives = functools.partial(
        library.make_gloo_tcp_collectives, hostname="127.0.0.1"
    )
    from dflash_jax import cli  # only now, since it looks at its terminal

    if prepare:
        prepare()
    try:
        cli.app(list(map(str, words)))
    finally:
        atexit._run_exitfuncs()  # as a real process does; JAX takes leave of the others there


def hang(*_):
    time.sleep(600)


def hang_at_start():
    from dflash_jax.run.stages import features

    features.choose_extractor = hang
    suspect_peers_soon()


def fail_in_batches(step, hangs):
    from dflash_jax.run.loop.batches import Batches

    def make(self, number, sound=Batches._make):
        if number != step:
            return sound(self, number)
        if hangs:
            hang()
        raise RuntimeError("the target broke")

    Batches._make = make


def suspect_peers_soon():
    from dflash_jax.runtime import watchdog

    watchdog.PEER_TIMEOUT = 4


def drill_briefly(patch=setattr):
    """A tiny random target teaches nothing, so any drafter counts as having caught on."""
    from dflash_jax.run.stages import drills

    patch(drills, "_CAUGHT_ON", 1.0)
    patch(drills, "LEAST_PACKS", 10)


def limit_files_to(size):
    warnings.filterwarnings("ignore", "Error writing persistent compilation cache")
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def stop_before_jax_starts():
    """On eight GPUs. It prints the drafter's count of them, JAX's share, and its back ends."""
    from jax._src import xla_bridge

    from dflash_jax.run import placement
    from dflash_jax.runtime.cluster import Cluster

    def join(self, gpus):
        print(len(gpus), os.environ["XLA_PYTHON_CLIENT_MEM_FRACTION"], xla_bridge._backends)
        sys.exit()

    placement.usable_gpus, Cluster.join = lambda named: [79 * 2**30] * 8, join
