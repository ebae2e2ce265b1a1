"""Data-sheet figures of the GPUs that estimates and utilisation are given for."""

from typing import NamedTuple


class Card(NamedTuple):
    memory: float  # bytes
    flops: float  # dense bf16, per second
    bandwidth: float  # of its memory, bytes per second
    link: float  # to another GPU, bytes per second each way


CARDS = {
    "h100": Card(80e9, 989e12, 3.35e12, 450e9),
    "h100-pcie": Card(80e9, 756e12, 2.0e12, 64e9),
    "h100-nvl": Card(94e9, 835e12, 3.9e12, 300e9),
    "h200": Card(141e9, 989e12, 4.8e12, 450e9),
    "a100": Card(80e9, 312e12, 2.0e12, 300e9),
    "b200": Card(180e9, 2250e12, 8e12, 900e9),
}


def peak_flops(device_kind: str, precision: str) -> float | None:
    """None for a device or precision without a known peak."""
    known = [name for name in CARDS if name in device_kind.lower().replace(" ", "-")]
    if not known or precision == "fp32":
        return None
    return CARDS[max(known, key=len)].flops * (2 if precision == "fp8" else 1)
