"""An estimate of how much faster an engine serves a target with a drafter.

A pass costs a fixed time for each layer, and its reading and multiplying, which overlap on a GPU. A
round is a pass of the drafter, one of the target over the block, and the engine's own work. The
constants are fitted to vLLM on an H200; docs/results.md says how far the result is off.
"""

import dataclasses
import math
from collections.abc import Sequence

import numpy as np

from dflash_jax.config.sampler import GREEDY, Sampler
from dflash_jax.evaluation.acceptance import lengths_by_chance
from dflash_jax.formats.gain import AtConcurrency, AtTokens, Gain
from dflash_jax.planning.decoding import Decoding
from dflash_jax.planning.gpus import GpuSpec

CONCURRENCIES = 1, 8, 32
_SEARCHED = [*range(1, 16), *(m << e for e in range(1, 7) for m in range(8, 16)), 1024]
_READING, _MULTIPLYING = 0.9, 0.7  # shares of the data sheet's rates
_LAYER_SECONDS = 52e-6
# Of routed experts' products: their tokens' moves, and tiles that stay part empty.
_ROUTING_COST = 2.0
_ROUND_SECONDS, _CPU_ROUND_SECONDS = 0.7e-3, 8e-3
_BYTES_PER_RANKED_LOGIT = 48  # what a search for a slot's top tokens costs, as memory traffic
# Rejection sampling: its kernels' launches, and their passes over the block's logits.
_SAMPLING_SECONDS, _BYTES_PER_SAMPLED_LOGIT = 0.2e-3, 16


def engine_gpus(weight_bytes: float, gpu: GpuSpec) -> int:
    """The GPUs that an engine splits a target over. It takes 90% of each, and needs a cache."""
    return 1 << max(math.ceil(weight_bytes / (0.85 * gpu.memory)) - 1, 0).bit_length()


@dataclasses.dataclass(frozen=True)
class Engine:
    target: Decoding
    drafter: Decoding
    gpu: GpuSpec
    context: int  # tokens in each request's cache
    sampler: Sampler = GREEDY

    @property
    def gpus(self) -> int:
        """The GPUs that the target is split over."""
        return engine_gpus(self.target.weight_bytes(self._item), self.gpu)

    @property
    def _item(self) -> int:
        return 2 if self.gpu.capability else 4

    def break_even(self, requests: int, tokens: int) -> float:
        """The τ at which drafting so many tokens gains nothing: a round's time, in plain steps."""
        own = _ROUND_SECONDS if self.gpu.capability else _CPU_ROUND_SECONDS
        if self.sampler.temperature:
            logits = requests * tokens * self.drafter.vocabulary
            own += _SAMPLING_SECONDS + logits * _BYTES_PER_SAMPLED_LOGIT / self.gpu.bandwidth
        passes = (
            self._seconds(model, requests, tokens + 1) for model in (self.drafter, self.target)
        )
        return (own + sum(passes)) / self._seconds(self.target, requests, 1)

    def best(self, requests: int, lengths: Sequence[float]) -> AtConcurrency:
        """`lengths` are τ for 1, 2, … tokens."""
        gains = [length / self.break_even(requests, n) for n, length in enumerate(lengths, 1)]
        best = max(gains)
        return AtConcurrency(concurrency=requests, tokens=gains.index(best) + 1, speedup=best)

    def gain(self, gpu_name: str, lengths: Sequence[float]) -> Gain:
        paying = [n for n in _SEARCHED if self.best(n, lengths).speedup > 1]
        return Gain(
            card=gpu_name if self.gpus == 1 else f"{self.gpus} x {gpu_name}",
            sampling=self.sampler,
            context=self.context,
            by_tokens=[AtTokens(tokens=n, accept_length=x) for n, x in enumerate(lengths, 1)],
            speedup=[self.best(requests, lengths) for requests in CONCURRENCIES],
            gain_ends=next((n for n in _SEARCHED if n > max(paying, default=0)), None),
        )

    def _seconds(self, model: Decoding, requests: int, tokens: int) -> float:
        # To take rejected tokens back, a recurrent state is written after each of them.
        cached = model.cache_bytes(self._item, self.context) + 4 * model.state * (1 + tokens)
        read = model.weight_bytes(self._item, requests, tokens) + requests * cached
        bandwidth = _READING * self.gpu.bandwidth
        reading = read / bandwidth
        rate = _MULTIPLYING * self.gpu.flops
        multiplying = model.flops(requests * tokens) / rate
        routing = _ROUTING_COST * model.routed_flops(requests * tokens) / rate
        overlapped = math.hypot(reading, multiplying) + routing
        work = overlapped if self.gpu.capability else reading + multiplying
        ranking = requests * tokens * model.ranked_logits * _BYTES_PER_RANKED_LOGIT / bandwidth
        return model.layers * _LAYER_SECONDS + (work + ranking) / self.gpus


def lengths_for(accept_length: float, drafted: int) -> list[float]:
    """τ for 1, 2, … tokens, if a whole block gives that and each token is as likely as the last."""
    lengths = lengths_by_chance(drafted)
    return [float(np.interp(accept_length, lengths[-1], each)) for each in lengths]
