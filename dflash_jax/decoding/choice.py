"""Choosing how a target answers, by checking continuous batching against the model's own logits."""

import numpy as np
import torch
from jaxtyping import Float
from torch import Tensor

from dflash_jax.decoding.continuous import Capacity, ContinuousDecoder, capacity_for
from dflash_jax.decoding.interface import Decoder, Demand, Request
from dflash_jax.decoding.layout import PAGE
from dflash_jax.decoding.passes import CacheShape, logits_of
from dflash_jax.decoding.stock import StockDecoder
from dflash_jax.errors import first_line, lacks_memory
from dflash_jax.logs import log
from dflash_jax.target.load import Target
from dflash_jax.target.packing.attention import CannotPack
from dflash_jax.target.verify import routing
from dflash_jax.target.verify.packable import require_windows, taking_documents
from dflash_jax.target.verify.rounding import probe_tokens, relative_errors, rounding
from dflash_jax.target.verify.sharpness import calm_attention
from dflash_jax.target.verify.sight import image_prompt

_PROBES = 3, 11, PAGE - 1  # lengths of prompts; the last one's answer turns a page
_PROBE_ANSWER = 4


def choose_decoder(target: Target, demand: Demand) -> Decoder:
    """The fastest that reproduces the target's own answers. Its description says why."""
    with target.info.handling():
        try:
            return _continuous(target, demand)
        except CannotPack as reason:
            if demand.cache_in_fp8:
                wide = choose_decoder(target, demand._replace(cache_in_fp8=False))
                if isinstance(wide, ContinuousDecoder):
                    wide.description += f". Its cache is not in fp8, since {reason}"
                return wide
            stock = StockDecoder(target, demand)
            stock.description += f", which is slower. It has no continuous batching, since {reason}"
            return stock


def _continuous(target: Target, demand: Demand) -> ContinuousDecoder:
    if demand.max_length > (longest := target.info.longest_document):
        raise CannotPack(f"LongRoPE would change all rows once one passes {longest} tokens")
    with taking_documents(target, target.info.depth):
        shape = CacheShape.of(target, demand.cache_in_fp8, demand.taps)
    require_windows(target, target.info.depth, shape.windows)
    if len(shape.stores) == bool(demand.taps):
        raise CannotPack("it takes no custom attention")

    pictured = image_prompt(target.info, 0) if target.info.vision else []
    if pictured and _looks_both_ways(target):
        raise CannotPack("it attends both ways within an image")
    probe_length = max(*_PROBES, len(pictured)) + _PROBE_ANSWER
    pages = 16 + len(pictured) // PAGE
    probe = ContinuousDecoder(target, shape, Capacity(len(_PROBES), pages), probe_length)
    graphable = target.device.type == "cuda" and not target.spread
    graphed = graphable and not routing.waits_for_experts(target) and _can_graph(probe)
    with routing.same_experts(target), calm_attention(target):
        _check(target, probe)
        if pictured:
            _check_with_an_image(target, probe, pictured)
    del probe
    capacity = capacity_for(shape, demand)
    decoder = ContinuousDecoder(target, shape, capacity, demand.max_length, demand.sampler)
    if graphed:
        decoder.steps.use_graphs()
        decoder.is_eager = False
        decoder.description += ", in CUDA graphs"
    elif routing.waits_for_experts(target):
        decoder.description += ", slowly, since no CUDA graph can hold its experts here"
    return decoder


def _looks_both_ways(target: Target) -> bool:
    stated = getattr(target.info.config, "use_bidirectional_attention", None)
    return bool(stated) or target.info.model_type == "gemma3"


def _can_graph(decoder: ContinuousDecoder) -> bool:
    try:
        decoder.steps.use_graphs()
    except RuntimeError as error:
        if lacks_memory(error):
            raise
        log.warning(
            "answers: no CUDA graph can hold a step, so it is slower: %s", first_line(error)
        )
        return False
    return True


@torch.no_grad()
def _check(target: Target, decoder: ContinuousDecoder) -> None:
    """Prompts that are answered together get the tokens and logits that each gets alone."""
    random = np.random.default_rng(0)
    requests = [
        Request(probe_tokens(target, random, length).tolist(), _PROBE_ANSWER, frozenset())
        for length in _PROBES
    ]
    ours = _last_logits(target, decoder, requests)

    # Rows are padded on the right, which a causal model cannot see.
    ids = np.stack([np.resize(r.prompt + r.answer, requests[-1].length) for r in requests])
    logits = target.model(input_ids=torch.from_numpy(ids).to(target.device), use_cache=False).logits
    own = torch.stack(
        [row[len(r.prompt) - 1 : r.length - 1] for row, r in zip(logits, requests, strict=True)]
    ).to(ours.device, torch.float32)
    chosen = torch.tensor([request.answer for request in requests], device=own.device)
    behind = (own.amax(-1) - own.gather(-1, chosen[..., None])[..., 0]) / own.std(-1)
    errors = relative_errors(ours, own[:, -1])

    bound = rounding(target, torch.tensor(target.info.depth - 1)).item()
    # In bf16 the median, since near ties go either way.
    worst = torch.max if target.dtype == torch.float32 else torch.median
    if not (worst(errors) < bound and worst(behind) < bound):
        raise CannotPack(f"its logits would differ from its own, by {worst(errors):.2g}")


@torch.no_grad()
def _check_with_an_image(target: Target, decoder: ContinuousDecoder, prompt: list[int]) -> None:
    request = Request(prompt, _PROBE_ANSWER, frozenset())
    try:
        [ours] = _last_logits(target, decoder, [request])
    except (TypeError, ValueError) as error:  # of a wrapper that takes no further arguments
        raise CannotPack(f"it cannot be given images there ({first_line(error)})") from None
    [own] = logits_of(target, target.final_states(np.array(prompt + request.answer[:-1]))[-1:])
    if (
        not relative_errors(ours, own)
        < rounding(target, torch.tensor(target.info.depth - 1)).item()
    ):
        raise CannotPack("behind an image its logits would differ from its own")


def _last_logits(
    target: Target, decoder: ContinuousDecoder, requests: list[Request]
) -> Float[Tensor, "requests V"]:
    for request in requests:
        decoder.add(request)
    while decoder.busy:
        decoder.launch()
        decoder.collect()
    return logits_of(target, decoder.steps.states[: len(requests)])
