"""Drafters on disk: Orbax checkpoints and the format that inference engines load.

Private: only the names in `dflash_jax.__all__` are stable between releases.
"""

__all__: list[str] = []
