"""The GPUs as torch sees them."""

import os

import numpy as np
import torch
from torch import Tensor


def gpu_count() -> int:
    return torch.cuda.device_count()


def gpu_name(gpu: int = 0) -> str | None:
    return torch.cuda.get_device_name(gpu) if gpu_count() else None


def gpu_memories() -> list[int]:
    """The bytes of each GPU that torch sees."""
    return [torch.cuda.get_device_properties(gpu).total_memory for gpu in range(gpu_count())]


def free_gpu_bytes(gpu: int) -> int:
    return torch.cuda.mem_get_info(gpu)[0]


def staged(values: np.ndarray, device: torch.device, dtype: torch.dtype = torch.long) -> Tensor:
    """Queues a copy to the device. From pinned memory the host need not wait for other work."""
    tensor = torch.tensor(np.ascontiguousarray(values), dtype=dtype)
    return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor


def pin_in_parallel() -> None:
    """Makes pinning new memory three times as fast. The decoder waits for it.

    That would reset a user's own settings of torch's allocator, so those stand.
    """
    if not {"PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"} & os.environ.keys():
        settings = "pinned_use_cuda_host_register:True,pinned_num_register_threads:8"
        torch._C._accelerator_setAllocatorSettings(settings)
