"""Chat rows to a token store to fixed-shape packs, in numpy.

Private: only the names in `dflash_jax.__all__` are stable between releases.
"""

__all__: list[str] = []
