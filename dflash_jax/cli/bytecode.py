"""Many images have packages without bytecode, and tell Python to write none beside them.

Every start would then spend ten seconds on compiling their sources, so our cache keeps the result.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from dflash_jax.files import cache_home

_FIRST = "torch", "transformers"  # needed at once, so all cores compile them
_UNUSED = "/(tests?|testing|transformers/models)/"
# A process imports each of these, which compiles just the files that are needed.
_LATER = (
    "flax.nnx, optax",
    "jax.experimental.pallas.mosaic_gpu",
    "huggingface_hub.hf_api",
    "triton.compiler.code_generator",
    "sympy",
)


def keep_bytecode() -> None:
    if not sys.dont_write_bytecode or sys.pycache_prefix or _has_bytecode("torch"):
        return
    sys.pycache_prefix, sys.dont_write_bytecode = str(cache_home() / "bytecode"), False
    os.environ |= {"PYTHONPYCACHEPREFIX": sys.pycache_prefix, "PYTHONDONTWRITEBYTECODE": ""}
    if not _has_bytecode("torch"):
        _fill_ahead(max(len(os.sched_getaffinity(0)) - 1, 1))


def _fill_ahead(cores: int) -> None:
    specs = filter(None, map(importlib.util.find_spec, _FIRST))
    folders = [str(Path(str(spec.origin)).parent) for spec in specs]
    jobs = [["-m", "compileall", f"-j{cores}", "-x", _UNUSED, *folders]]
    jobs += [["-c", f"import {name}"] for name in _LATER[:cores]]
    for job in jobs:  # with -P, nothing is imported from the working folder
        command = [sys.executable, "-P", *job]
        helper = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
        os.setpriority(os.PRIO_PROCESS, helper.pid, 19)  # they outnumber the cores


def _has_bytecode(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return not spec or os.path.exists(importlib.util.cache_from_source(str(spec.origin)))
