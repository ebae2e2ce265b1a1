"""transformers imports packages for images and sound wherever it finds them. That takes seconds.

It looks for each only once, so they are hidden from that look. Anything else can still import them.
"""

import importlib
import sys

_UNUSED = "scipy", "sklearn", "torchaudio", "torchvision"


def hide_from_transformers() -> None:
    if "transformers" in sys.modules:
        return
    hidden = [name for name in _UNUSED if name not in sys.modules]
    sys.modules.update(dict.fromkeys(hidden))  # type: ignore[arg-type]
    try:
        utils = importlib.import_module("transformers.utils")
        for name in hidden:
            getattr(utils, f"is_{name}_available")()
    finally:
        for name in hidden:
            del sys.modules[name]
