"""One run: its settings, devices and folder, and the trainer that joins them.

Private: only the names in `dflash_jax.__all__` are stable between releases.
"""

__all__: list[str] = []
