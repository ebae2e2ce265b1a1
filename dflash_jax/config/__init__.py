"""The settings: their schema, where they come from, and how a run stores them.

Private: only the names in `dflash_jax.__all__` are stable between releases.
"""

__all__: list[str] = []
