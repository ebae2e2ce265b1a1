"""speculators' own modules. The package also imports its data loader, which needs a server."""

import importlib
import sys
import types


def speculators(module):
    sys.modules.setdefault("speculators.train.data", types.SimpleNamespace(BatchType=dict))
    return importlib.import_module(f"speculators.{module}")
