"""Block-sparse attention for Hopper GPUs, in Pallas Mosaic GPU.

In both kernels one warpgroup feeds shared memory through TMA while two multiply with wgmma.
"""

from dflash_jax.kernels.attention.hopper.backward_kernel import backward
from dflash_jax.kernels.attention.hopper.forward_kernel import forward

__all__ = ["backward", "forward"]
