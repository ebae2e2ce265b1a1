"""What each command other than `train` and `plan` does, once its arguments are parsed.

Private: only the names in `dflash_jax.__all__` are stable between releases.
"""

__all__: list[str] = []
