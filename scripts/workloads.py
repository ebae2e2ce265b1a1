"""The shapes that the benchmarks time. A pack is one fully supervised document."""

import dataclasses


@dataclasses.dataclass(frozen=True)
class Workload:
    hidden: int = 4096
    intermediate: int = 12288
    heads: int = 32
    kv_heads: int = 8
    head_dim: int = 128
    vocab: int = 151936
    taps: int = 5
    windows: tuple[int | None, ...] = (None,) * 5
    block: int = 16
    tokens: int = 4096
    anchors: int = 512


WORKLOADS = {
    "qwen3-8b": Workload(),
    "qwen3.6-27b": Workload(5120, 17408, vocab=248320, windows=(2048,) * 4 + (None,)),
    "qwen3-8b-32k": Workload(tokens=32768),
    "qwen3-8b-64k": Workload(tokens=65536, anchors=2048),
    "tiny": Workload(64, 128, 4, 2, 16, 512, 2, (32, None), 8, 128, 16),
}
