"""Train DFlash block-diffusion drafters in JAX.

The names in `__all__`, the command line and the config keys are the public interface. Every
module below this one is private. Importing the package loads neither jax nor torch.
"""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dflash_jax.formats.load import load_drafter
    from dflash_jax.inspection import inspect_step
    from dflash_jax.kernels.layout import BlockLayout

__version__ = "0.2.0"
__all__ = ["BlockLayout", "inspect_step", "load_drafter"]

_HOMES = {
    "BlockLayout": "kernels.layout",
    "inspect_step": "inspection",
    "load_drafter": "formats.load",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_HOMES[name]}"), name)


def __dir__() -> list[str]:
    return [*__all__, "__version__"]
