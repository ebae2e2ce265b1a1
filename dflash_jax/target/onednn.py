"""A target's float32 products on a CPU.

torch gives them to MKL. With oneDNN, SmolLM2 takes a fifth less time on an AMD processor, but
8% more for a pack on an Intel one, which therefore keeps MKL.
torch.compile cannot trace these, and never meets a target on a CPU.
"""

from pathlib import Path

import torch
from jaxtyping import Float
from torch import Tensor, nn

_PROCESSOR = Path("/proc/cpuinfo")
_LEAST_WEIGHTS = 1 << 18  # a smaller product does not pay for converting its input and its result


class _Linear(nn.Linear):
    def forward(self, x: Float[Tensor, "*rows in"]) -> Float[Tensor, "*rows out"]:
        if not x.numel():  # as for an expert that no token chose
            return super().forward(x)
        return super().forward(x.to_mkldnn()).to_dense()


def use_onednn(model: nn.Module) -> None:
    if not (torch.backends.mkl.is_available() and torch.backends.mkldnn.is_available()):
        return
    if not (_PROCESSOR.exists() and "AuthenticAMD" in _PROCESSOR.read_text()):
        return
    for module in model.modules():
        if type(module) is nn.Linear and module.weight.numel() >= _LEAST_WEIGHTS:
            module.__class__ = _Linear
