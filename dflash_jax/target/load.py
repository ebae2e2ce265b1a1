"""The frozen target on one device, and the parts of it that a drafter uses."""

import contextlib
import functools
import hashlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
import transformers
from jaxtyping import Float, Int
from torch import Tensor

from dflash_jax.config.schema import TargetConfig
from dflash_jax.data.images.tokens import has_images
from dflash_jax.errors import UserError, lacks_memory
from dflash_jax.logs import log
from dflash_jax.target import fp8
from dflash_jax.target.adapter import merged, without_adapter
from dflash_jax.target.fused import fused_forwards
from dflash_jax.target.gpus import staged
from dflash_jax.target.info import USE_SERVERS, TargetInfo, load_error
from dflash_jax.target.packing import delta
from dflash_jax.target.packing.attention import PACKED

DTYPES = {"fp32": torch.float32, "bf16": torch.bfloat16}


def default_dtype(on_gpu: bool) -> str:
    return "bf16" if on_gpu else "fp32"


def dtype_for(asked: TargetConfig, on_gpu: bool) -> str:
    return asked.dtype or default_dtype(on_gpu)


def _checksum(tensor: Tensor) -> int:
    parts = tensor.flatten().split(1 << 24)
    return sum(int(x.to(torch.bfloat16).view(torch.int16).sum(dtype=torch.int64)) for x in parts)


def _sample(tensor: Tensor) -> Tensor:
    flat = tensor.detach().flatten()
    return flat[:: max(1, len(flat) // 64)].to(torch.bfloat16, copy=True)


class _Original(NamedTuple):
    """What is kept of a weight that now lies in fp8, to know the model by."""

    sample: Tensor
    checksum: int


def matrices_checksum(embedding: Tensor, head: Tensor) -> int:
    """The checksum by which a target is known whether it runs here or on servers."""
    return _checksum(embedding) + _checksum(head)


class _LastTap(Exception):
    """Ends a forward pass once every feature is in hand."""


class Target:
    def __init__(self, model: Any, info: TargetInfo) -> None:
        self.model, self.info = model.eval().requires_grad_(False), info
        self.embedding: Float[Tensor, "V H"] = model.get_input_embeddings().weight.detach()
        self.head: Float[Tensor, "V H"] = model.get_output_embeddings().weight.detach()
        self.device, self.dtype = self.embedding.device, self.embedding.dtype
        self.decoder, self.layers = _find_layers(model, info)
        self.delta_layers = delta.delta_layers(self.layers)
        self.fused_forwards = fused_forwards(self.decoder)
        self._originals: dict[str, _Original] = {}

    @classmethod
    def load(cls, info: TargetInfo, gpus: Sequence[int], dtype: str) -> "Target":
        """Loads onto the CPU if `gpus` is empty. Over several, the layers are shared out evenly."""
        info.require_loadable()
        if info.in_fp8:
            fp8.require_gpus(gpus)
        where: dict[str, Any] = {"device_map": {"": gpus[0] if gpus else "cpu"}}
        if len(gpus) > 1:
            room = {gpu: int(0.9 * torch.cuda.mem_get_info(gpu)[0]) for gpu in gpus}
            where = {"device_map": "balanced", "max_memory": room}
        if getattr(info.config, "attn_logit_softcapping", None):
            where["attn_implementation"] = "eager"  # the default leaves out the cap
        if info.quantization and not info.stays_in_fp8:
            where["quantization_config"] = info.quantization
            method = info.quantized["quant_method"]
            log.info(
                "target: its %s weights are expanded to %s, and take that memory", method, dtype
            )
        name, revision = info.stored_as
        try:
            with without_adapter(name) as weights:
                model, report = info.loader.from_pretrained(
                    weights,
                    revision=revision or "main",
                    dtype=DTYPES[dtype],
                    generation_config=transformers.GenerationConfig(),  # its own is not used
                    use_safetensors=True,  # other weight files are pickles
                    use_kernels=False,  # or transformers fetches kernels from the hub and runs them
                    trust_remote_code=info.trust_remote_code,
                    output_loading_info=True,
                    **where,
                )
        except Exception as error:  # transformers and the hub raise many kinds
            if lacks_memory(error):
                raise
            raise load_error(name, error) from None
        if missing := sorted(report["missing_keys"]):
            raise UserError(
                f"target.model: {name} lacks {len(missing)} tensors, such as {missing[0]}. "
                "Give a complete causal language model."
            )
        if any(weight.is_meta for weight in model.parameters()):
            raise UserError(
                f"{info.name} does not fit on GPUs {list(gpus)}. Raise target.gpus_per_replica, "
                "or have vLLM run it with target.servers."
            )
        with info.handling():
            target = cls(
                merged(model, info.adapter, info.config.vocab_size) if info.adapter else model, info
            )
            if info.in_fp8:
                target.use_fp8()
        return target

    def use_fp8(self) -> None:
        """Converts a matrix at a time, so that an FP8 checkpoint takes only its own memory."""
        for name, weight in fp8.convert(self.model, self.layers, self.dtype):
            self._originals[name] = _Original(_sample(weight), _checksum(weight))
        log.info("target: %d matrices multiply in fp8", len(self._originals))

    @property
    def in_fp8(self) -> bool:
        return bool(self._originals)

    @property
    def spread(self) -> bool:
        return len({weight.device for weight in self.model.parameters()}) > 1

    @functools.cached_property
    def fingerprint(self) -> str:
        """Knows the model by a sample of every tensor, wherever it lies and in any precision."""
        samples = [
            self._originals[name].sample if name in self._originals else _sample(weight)
            for name, weight in sorted(self.model.named_parameters())
        ]
        joined = torch.cat([sample.to(self.device) for sample in samples])
        return hashlib.sha256(joined.float().cpu().numpy().tobytes()).hexdigest()

    @functools.cached_property
    def checksum(self) -> int:
        """A sum over every weight and stored buffer in bf16, where `fingerprint` samples."""
        plain = (x for name, x in self.model.state_dict().items() if name not in self._originals)
        tensors = {(x.device, x.data_ptr()): x for x in plain}
        converted = sum(original.checksum for original in self._originals.values())
        return converted + sum(map(_checksum, tensors.values()))

    @functools.cached_property
    def matrices_checksum(self) -> int:
        return matrices_checksum(self.embedding, self.head)

    @property
    def identity(self) -> list[Any]:
        """All that decides the target's outputs."""
        precision = "fp8" if self.in_fp8 else str(self.dtype)
        return [self.fingerprint, self.checksum, self.info.behaviour, precision]

    @torch.no_grad()
    def tap(
        self, taps: Sequence[int], tokens: Int[Tensor, "rows length"], **inputs: Any
    ) -> Float[Tensor, "rows length F"]:
        """The residual stream after each tapped layer. Later layers and the head do not run.

        A tap equal to the depth is the final normed state, which the head reads.
        """
        states: list[Tensor] = []

        def keep(module: Any, args: Any, output: Any) -> None:
            states.append((output[0] if isinstance(output, tuple) else output).to(self.device))
            if len(states) == len(taps):
                raise _LastTap

        with contextlib.ExitStack() as hooks, contextlib.suppress(_LastTap):
            for layer in set(taps) - {len(self.layers)}:
                hooks.enter_context(self.layers[layer].register_forward_hook(keep))
            keep(None, None, self.decoder(input_ids=tokens, **{"use_cache": False} | inputs)[0])
        return torch.cat(states, dim=-1)

    def final_states(self, tokens: Int[np.ndarray, " T"]) -> Float[Tensor, "T H"]:
        return self.tap_document([self.info.depth], tokens)

    @torch.no_grad()
    def tap_document(
        self, taps: Sequence[int], tokens: Int[np.ndarray, " T"]
    ) -> Float[Tensor, "T F"]:
        """One document by the model's own code."""
        if has_images(tokens):
            return self.tap_with_images(taps, [tokens])[0]
        return self.tap(taps, staged(tokens[None], self.device))[0]

    @torch.no_grad()
    def tap_with_images(
        self, taps: Sequence[int], documents: Sequence[Int[np.ndarray, " _"]]
    ) -> Float[Tensor, "rows length F"]:
        """Documents that each have some, through the whole model, padded on the right.

        A tap is the next layer's input, as in engines: DeepStack adds to it between layers.
        """
        assert self.info.vision
        states: list[Tensor] = []

        def keep(module: Any, args: Any, named: dict[str, Any]) -> None:
            states.append((args[0] if args else named["hidden_states"]).to(self.device))
            if len(states) == len(taps):
                raise _LastTap

        longest = max(map(len, documents))
        rows = [np.pad(tokens, (0, longest - len(tokens))) for tokens in documents]
        inputs = self.info.vision.inputs(rows, self.device, self.dtype)
        with contextlib.ExitStack() as hooks, contextlib.suppress(_LastTap):
            for layer in set(taps) - {len(self.layers)}:
                following = self.layers[layer + 1]
                hooks.enter_context(following.register_forward_pre_hook(keep, with_kwargs=True))
            keep(None, self.model.base_model(**inputs, use_cache=False)[:1], {})
        return torch.cat(states, dim=-1)

    @contextlib.contextmanager
    def packing(self) -> Iterator[None]:
        """Within this, a forward pass takes `documents` and keeps them apart."""
        config = self.decoder.config
        own, config._attn_implementation = config._attn_implementation, PACKED
        try:
            with delta.packing(self.delta_layers):
                yield
        finally:
            config._attn_implementation = own


def _find_layers(model: Any, info: TargetInfo) -> tuple[Any, Any]:
    """The module that holds both the embedding and the stack of layers, and that stack."""
    embedding = model.get_input_embeddings()
    for module in model.modules():
        children = list(module.children())
        stacks = [
            c for c in children if isinstance(c, torch.nn.ModuleList) and len(c) == info.depth
        ]
        if stacks and embedding in children:
            return module, stacks[0]
    raise UserError(
        f"target.model: found no stack of {info.depth} decoder layers in {info.name}. {USE_SERVERS}"
    )
