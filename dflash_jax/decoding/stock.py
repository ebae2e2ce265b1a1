"""Answers from transformers' own `generate`, a batch at a time. It suits any target."""

import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor

from dflash_jax.data.images.tokens import has_images
from dflash_jax.decoding.continuous import free_bytes
from dflash_jax.decoding.interface import Demand, Request
from dflash_jax.decoding.logits import History, adjusted
from dflash_jax.target.load import Target
from dflash_jax.target.size import decoding_counts

_BATCH_ROWS = 64
_BATCH_TOKENS = 65536


class StockDecoder:
    is_eager = True

    def __init__(self, target: Target, demand: Demand) -> None:
        self._target, self._max_length = target, demand.max_length
        self._rows = min(demand.rows or _BATCH_ROWS, _BATCH_ROWS)
        cached = sum(width for width, _ in decoding_counts(target.info)["caches"])
        # Half of the memory is left for reading the prompts, which happens all at once.
        room = free_bytes(target.device, demand) // 2
        self._tokens = min(_BATCH_TOKENS, room // max(cached * target.dtype.itemsize, 1))
        self._waiting: list[Request] = []
        self.description = f"transformers' generate, in batches of {self._rows}"
        # A request's sampler has all that is to apply of the model's own file.
        target.model.generation_config = transformers.GenerationConfig()

    @property
    def wanted(self) -> int:
        return 2 * self._rows - len(self._waiting)

    @property
    def busy(self) -> bool:
        return bool(self._waiting)

    def add(self, request: Request) -> None:
        self._waiting.append(request)

    def launch(self) -> None:
        """`generate` waits for every step, so all the work is in `collect`."""

    @torch.no_grad()
    def collect(self, seconds: float | None = None) -> list[Request]:
        if not (batch := self._take_batch()):
            return []
        target, first, width = self._target, batch[0], max(r.length for r in batch)
        ids = torch.zeros(len(batch), width, dtype=torch.long)
        mask = torch.zeros_like(ids)
        for row, request in enumerate(batch):
            ids[row, -request.length :] = torch.tensor(request.prompt)
            mask[row, -request.length :] = 1
        inputs = {"input_ids": ids.to(target.device)}
        if target.info.vision and has_images(first.prompt):
            inputs = target.info.vision.inputs(list(ids.numpy()), target.device, target.dtype)
        _generator_of(target.device).manual_seed(first.seed)
        temperature = first.sampler.temperature
        options = {"temperature": temperature, "top_k": 0} if temperature else {}
        is_prompt = mask.bool().to(target.device)

        def adjust(tokens: Int[Tensor, "rows L"], logits: Float[Tensor, "rows V"]) -> Tensor:
            own = tokens.clone()
            own[:, :width] = tokens[:, :width].where(is_prompt, tokens[:, -1:])
            is_answer = torch.arange(own.shape[1], device=own.device) >= width
            return adjusted(logits, first.sampler, History(own, is_answer.expand_as(own)))

        with target.info.handling():
            generated = target.model.generate(
                **inputs,
                attention_mask=mask.to(target.device),
                max_new_tokens=max(request.limit for request in batch),
                max_time=seconds,
                do_sample=bool(options),
                **options,
                logits_processor=transformers.LogitsProcessorList([adjust]),
                eos_token_id=sorted(first.stops) or None,
                pad_token_id=min(first.stops, default=0),
            )
        for request, tokens in zip(batch, generated[:, width:].tolist(), strict=True):
            request.extend(tokens)
        return batch

    def drain(self) -> list[Request]:
        rest, self._waiting = self._waiting, []
        return rest

    def _take_batch(self) -> list[Request]:
        """The oldest request, and those that can share its call. Every row runs equally long."""
        batch: list[Request] = []
        width = limit = 0
        for request in self._waiting:
            wider, longer = max(width, request.length), max(limit, request.limit)
            if not batch or (
                (request.sampler, request.stops) == (batch[0].sampler, batch[0].stops)
                and has_images(request.prompt) == has_images(batch[0].prompt)
                and len(batch) < min(self._rows, self._tokens // (wider + longer))
                and wider + longer <= self._max_length
            ):
                batch.append(request)
                width, limit = wider, longer
        self._waiting = [request for request in self._waiting if request not in batch]
        return batch


def _generator_of(device: torch.device) -> torch.Generator:
    """Seeding any other would disturb the replica that samples there."""
    on_gpu = device.type == "cuda"
    return torch.cuda.default_generators[device.index] if on_gpu else torch.default_generator
