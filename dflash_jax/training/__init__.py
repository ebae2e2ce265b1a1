"""The compiled step, its state and its optimizer. Pure JAX: no files and no torch.

Private: only the names in `dflash_jax.__all__` are stable between releases.
"""

__all__: list[str] = []
