"""What images add to a pass of the target. Rates are of SmolVLM and Qwen3-VL on an H200 machine."""

from typing import NamedTuple

from dflash_jax.planning.gpus import GpuSpec

_PROCESSING = 1.7e8  # values a second, from all the threads that make pixels
_TOWER_FLOPS = 4e5  # for each value
_EAGER_SHARE = 0.3  # of a GPU's peak; a CPU reaches its rate
_LAUNCHING = 3e-3  # seconds for each layer of an eager pass


class Images(NamedTuple):
    """Those of the average chat."""

    share: float = 0.0  # of the chats that have any
    tokens: float = 0.0
    values: float = 0.0  # of their pixels, as the processor makes them
    chat_tokens: float = 1.0  # with theirs

    @property
    def text_share(self) -> float:
        return 1 - self.tokens / self.chat_tokens


class ImageSeconds(NamedTuple):
    batched: float  # as for features
    alone: float  # as before an answer

    @property
    def evaluated(self) -> float:
        """A held-out prompt is answered, has its tokens' chances found, and gets features."""
        return 2 * self.alone + self.batched


def image_seconds(images: Images, multiplied: int, layers: int, gpu: GpuSpec) -> ImageSeconds:
    """Other threads make the pixels while the target multiplies by so many weights."""
    flops = _TOWER_FLOPS * images.values + 2 * multiplied * images.tokens
    rate = gpu.flops * (_EAGER_SHARE if gpu.capability else 1)
    batched = max(images.values / _PROCESSING, flops / rate)
    return ImageSeconds(batched, batched + images.share * layers * _LAUNCHING)
