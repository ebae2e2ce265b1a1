"""Data-sheet figures of the GPUs that estimates and utilisation are given for."""

from typing import NamedTuple


class Card(NamedTuple):
    memory: float  # bytes that a program sees
    flops: float  # dense bf16, per second
    bandwidth: float  # of its memory, bytes per second
    link: float  # to another GPU, bytes per second each way
    capability: float  # CUDA's compute capability


GIB = 2**30
CARDS = {
    "h100": Card(79 * GIB, 989e12, 3.35e12, 450e9, 9.0),
    "h100-pcie": Card(79 * GIB, 756e12, 2.0e12, 64e9, 9.0),
    "h100-nvl": Card(93 * GIB, 835e12, 3.9e12, 300e9, 9.0),
    "h200": Card(139 * GIB, 989e12, 4.8e12, 450e9, 9.0),
    "a100": Card(79 * GIB, 312e12, 2.0e12, 300e9, 8.0),
    "b200": Card(178 * GIB, 2250e12, 8e12, 900e9, 10.0),
}


def peak_flops(device_kind: str, precision: str) -> float | None:
    """None for a device or precision without a known peak."""
    known = [name for name in CARDS if name in device_kind.lower().replace(" ", "-")]
    if not known or precision == "fp32":
        return None
    return CARDS[max(known, key=len)].flops * (2 if precision == "fp8" else 1)
