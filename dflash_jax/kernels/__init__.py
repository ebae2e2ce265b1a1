"""Block layout, attention and matrix products: arrays in, arrays out.

Private: only the names in `dflash_jax.__all__` are stable between releases.
"""

__all__: list[str] = []
