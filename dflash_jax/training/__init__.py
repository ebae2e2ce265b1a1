"""The compiled step, the loop around it and the run folder.

Private: only the names in `dflash_jax.__all__` are stable between releases.
"""

__all__: list[str] = []
