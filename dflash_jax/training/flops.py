"""The arithmetic that a step stands for, counted on the plain model with nothing recomputed."""

from typing import Any

import numpy as np

from dflash_jax.drafter.spec import DrafterSpec

# Dense bf16 TFLOP/s from NVIDIA's data sheets; the first name found in the device's wins.
_PEAKS = {"H100 PCIe": 756, "H100 NVL": 835, "H100": 989, "H200": 989, "A100": 312, "B200": 2250}


def peak_flops(device: Any, precision: str) -> float | None:
    """None for a device or precision without a known peak."""
    peak = next((rate for name, rate in _PEAKS.items() if name in device.device_kind), None)
    if peak is None or precision == "fp32":
        return None
    return peak * 1e12 * (2 if precision == "fp8" else 1)


def pack_flops(spec: DrafterSpec, tokens: int, anchors: int, positions: np.ndarray) -> float:
    """Forward and backward on one pack whose anchors are drawn from `positions`."""
    if not len(positions):
        return 0.0
    anchors = min(anchors, len(positions))
    hidden, slots = spec.hidden_size, anchors * spec.block_size
    q_width, kv_width = spec.heads * spec.head_dim, spec.kv_heads * spec.head_dim
    # A product costs 2 forward, 2 for its input's gradient and 2 for its weight's.
    total = 4.0 * tokens * spec.feature_size * hidden
    total += 4.0 * (slots - anchors) * hidden * spec.vocab_size
    for window in spec.windows:
        keys = np.minimum(positions, window or np.inf).mean() + spec.block_size
        total += 6.0 * slots * hidden * (2 * q_width + 2 * kv_width + 3 * spec.intermediate_size)
        total += 6.0 * tokens * hidden * 2 * kv_width
        total += 3.5 * 4 * slots * keys * q_width
    return float(total)
