"""The frozen torch model: the only part of the package that imports torch.

Private: only the names in `dflash_jax.__all__` are stable between releases.
"""

__all__: list[str] = []
