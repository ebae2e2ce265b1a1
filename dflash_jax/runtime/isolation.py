"""Keeping a caller's use of JAX and torch apart from a run's, so that neither changes the other."""

import contextlib
import logging
import sys
from collections.abc import Iterator
from typing import Any

import jax
from jax.experimental.compilation_cache import compilation_cache

from dflash_jax.files import cache_home, trim_cache
from dflash_jax.target.isolation import torch_defaults

# Set for the whole process, since JAX's own context managers would not reach a run's threads.
_JAX_DEFAULTS = {
    "jax_enable_x64": False,
    "jax_default_prng_impl": "threefry2x32",
    "jax_threefry_partitionable": True,
    "jax_default_matmul_precision": None,
    "jax_numpy_rank_promotion": "allow",
    "jax_numpy_dtype_promotion": "standard",
    "jax_default_device": None,
}
# After each call into torch or JAX a thread waits so long for any other that runs Python.
_SWITCH_SECONDS = 2e-4


@contextlib.contextmanager
def library_defaults() -> Iterator[None]:
    """JAX and torch as a fresh process has them. The caller's settings come back afterwards."""
    # Orbax logs a traceback for every array that it fails on, before it raises the error itself.
    orbax = logging.getLogger("absl")
    with _jax_options(_JAX_DEFAULTS), torch_defaults(), contextlib.ExitStack() as undo:
        undo.callback(orbax.setLevel, orbax.level)
        orbax.setLevel(logging.CRITICAL)
        undo.callback(sys.setswitchinterval, sys.getswitchinterval())
        sys.setswitchinterval(_SWITCH_SECONDS)
        yield


@contextlib.contextmanager
def keeping_compiled_programs() -> Iterator[None]:
    """Within this, JAX's persistent cache is on. A place that the user has chosen stands."""
    with contextlib.ExitStack() as undo:
        if not jax.config.values["jax_compilation_cache_dir"]:
            trim_cache()
            options = {
                "jax_compilation_cache_dir": str(cache_home() / "xla"),
                "jax_persistent_cache_min_compile_time_secs": 0.1,
            }
            undo.callback(compilation_cache.reset_cache)
            undo.enter_context(_jax_options(options))
            compilation_cache.reset_cache()  # JAX looks at the options only once
        yield


@contextlib.contextmanager
def _jax_options(options: dict[str, Any]) -> Iterator[None]:
    with contextlib.ExitStack() as undo:
        for name, value in options.items():
            if (before := jax.config.values[name]) != value:
                undo.callback(jax.config.update, name, before)
                jax.config.update(name, value)
        yield
