"""Many images have packages without bytecode, and tell Python to write none beside them.

Every start would then spend ten seconds on compiling their sources, so our cache keeps the result.
"""

import importlib.util
import os
import subprocess
import sys
from pathlib import Path

from dflash_jax.files import cache_home

_LARGE = "torch", "transformers", "sympy", "triton", "scipy"  # in the order of their imports
_UNUSED = "/(tests?|testing|transformers/models)/"


def keep_bytecode() -> None:
    if not sys.dont_write_bytecode or sys.pycache_prefix or _has_bytecode("torch"):
        return
    sys.pycache_prefix, sys.dont_write_bytecode = str(cache_home() / "bytecode"), False
    os.environ |= {"PYTHONPYCACHEPREFIX": sys.pycache_prefix, "PYTHONDONTWRITEBYTECODE": ""}
    if not _has_bytecode("torch"):  # the other cores fill the cache ahead of this one's imports
        specs = filter(None, map(importlib.util.find_spec, _LARGE))
        folders = [Path(str(spec.origin)).parent for spec in specs]
        workers = max(len(os.sched_getaffinity(0)) - 1, 1)
        command = [sys.executable, "-m", "compileall", f"-j{workers}", "-x", _UNUSED]
        subprocess.Popen([*command, *folders], stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)


def _has_bytecode(package: str) -> bool:
    spec = importlib.util.find_spec(package)
    return not spec or os.path.exists(importlib.util.cache_from_source(str(spec.origin)))
