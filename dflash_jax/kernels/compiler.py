"""The XLA options that the package's large programs are compiled with."""

from typing import Any

import jax

GPU_OPTIONS: dict[str, Any] = {
    # cuBLASLt is faster than XLA's own Triton products at these sizes, needs no search at compile
    # time, and is the only route to fp8.
    "xla_gpu_enable_triton_gemm": False,
    # Merging products that share an operand costs more in concatenation than it saves.
    "xla_gpu_dot_merger_threshold_mb": 0,
    # cuBLASLt's own choice of kernel was as fast as a search, which costs seconds at start-up and
    # would be misled by the target's work on the same GPU.
    "xla_gpu_autotune_level": 0,
}
# Without this every step copies the optimizer's moments, which is a tenth of a small step's time.
CPU_OPTIONS: dict[str, Any] = {"xla_cpu_copy_insertion_use_region_analysis": True}


def compile_for(lowered: jax.stages.Lowered, device: Any) -> jax.stages.Compiled:
    return lowered.compile(GPU_OPTIONS if device.platform == "gpu" else CPU_OPTIONS)
