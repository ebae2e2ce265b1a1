"""The product's commands, each in a process of its own, so that none inherits a start or memory."""

import json
import subprocess
import sys
from typing import Any

_COMMAND = sys.executable, "-m", "dflash_jax"


def run(*words: object) -> None:
    subprocess.run([*_COMMAND, *map(str, words)], stdout=sys.stderr, check=True)


def evaluated(*words: object) -> list[dict[str, Any]]:
    """The results of `eval`."""
    printed = subprocess.check_output([*_COMMAND, "eval", *map(str, words), "--json"])
    return list(json.loads(printed)["results"])
