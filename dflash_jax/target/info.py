"""What a target's config and tokenizer say, read without its weights."""

import contextlib
import dataclasses
import functools
import json
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import transformers
from jaxtyping import Int

from dflash_jax.config.sampler import Sampler, served_sampler
from dflash_jax.config.schema import NO_TEMPLATE, DataConfig, ServingConfig, TargetConfig
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.images.tokens import Tokens, plain
from dflash_jax.errors import UserError, first_line, lacks_memory
from dflash_jax.files import ADAPTER_CONFIG, read_json
from dflash_jax.logs import log
from dflash_jax.target import adapter as adapters
from dflash_jax.target.templates import chat_template
from dflash_jax.target.vision import Vision, takes_images

# Keys of a config that change no hidden state.
_INERT = re.compile(
    r"_.*|.*_token_id|.*dropout.*|.*pdrop|output_.*|.*aux_loss.*|(torch_)?dtype|architectures|auto_map|"
    r"transformers_version|use_cache|cache_implementation|return_dict|initializer_range|id2label|"
    r"label2id|problem_type|quantization_config|pretraining_tp|transformers\.js_config"
)

USE_SERVERS = "If vLLM has this model, it can run it for us: set target.servers."


class Lengths(NamedTuple):
    pack_tokens: int
    max_length: int  # of a document


@dataclasses.dataclass(frozen=True, eq=False)
class TargetInfo:
    name: str
    trust_remote_code: bool
    config: Any  # the text model's, also where a vision model wraps it
    tokenizer: Any  # None where only the config was asked for
    stop_tokens: frozenset[int]
    loader: Any  # the auto class that takes it
    quantized: dict[str, Any]  # its `quantization_config`, if it has one
    wrapper: Any = None  # the config around `config`, if there is one
    ties_head: bool = False  # to the embedding
    model_type: str = ""  # of the whole model, by which engines know it
    wrapper_stops: frozenset[int] = frozenset()  # those stop tokens that only a wrapper names
    template: str | None = None  # `target.chat_template`, with a file's whole path
    adapter: adapters.Adapter | None = None  # to merge into its base
    in_fp8: bool = False  # whether its layers' products are to run so
    vision: Vision | None = None  # if images are to be read
    generation: Mapping[str, Any] = dataclasses.field(default_factory=dict)  # as engines read it

    @property
    def depth(self) -> int:
        """LongCat counts each of its layers twice, for its two attentions."""
        is_doubled = self.config.model_type == "longcat_flash"
        return self.config.num_hidden_layers // (2 if is_doubled else 1)

    @property
    def stored_as(self) -> tuple[str, str | None]:
        """The name and revision of the whole weights."""
        return (self.adapter.base, self.adapter.revision) if self.adapter else (self.name, None)

    @property
    def quantization(self) -> Any:
        """The options that load a quantised checkpoint as plain weights, if there are any."""
        options = {"fp8": transformers.FineGrainedFP8Config, "mxfp4": transformers.Mxfp4Config}
        found = options.get(str(self.quantized.get("quant_method")))
        return found and found(dequantize=True)

    @property
    def stays_in_fp8(self) -> bool:
        """Whether it is loaded as it is stored. Merging an adapter needs expanded weights."""
        return self.in_fp8 and self.quantized.get("quant_method") == "fp8" and not self.adapter

    def require_loadable(self) -> None:
        if self.quantized and not self.quantization:
            method = self.quantized.get("quant_method")
            if self.adapter:
                raise UserError(
                    f"The adapter {self.name} has the base {self.adapter.base}, which is quantised "
                    f"with {method} and so cannot be merged with it. Name the model that this was "
                    "made from with target.base, in place of its base_model_name_or_path."
                )
            raise UserError(
                f"target.model: {self.name} is quantised with {method}, "
                "which is not supported in process. Give the checkpoint that it was made from, or "
                "an FP8 or MXFP4 one; or have vLLM run it with target.servers."
            )

    @property
    def max_positions(self) -> int:
        """Scaled RoPE stretches the stated length, where the config has not done that already."""
        stated = getattr(self.config, "max_position_embeddings", None) or 32768
        kind, factor = self.rope.get("rope_type"), self.rope.get("factor") or 1
        if kind == "yarn":
            original = self.rope.get("original_max_position_embeddings") or stated
            return max(stated, int(original * factor))
        is_stretched = kind in ("linear", "dynamic") and "gemma3" not in self.config.model_type
        return int(stated * factor) if is_stretched else stated

    @property
    def embedding_scale(self) -> float:
        """Gemma multiplies its embedding rows by √H. Loading the weights checks this."""
        return self.config.hidden_size**0.5 if "gemma" in self.config.model_type else 1.0

    @property
    def logit_scale(self) -> float:
        """Like `soft_cap`, checked against the model's own logits when the weights are loaded."""
        factor = (
            _first_stated("logit_scale", self.config)
            or _first_stated("output_multiplier", self.config)
            or 1.0
        )
        return factor / getattr(self.config, "logits_scaling", 1.0)

    @property
    def soft_cap(self) -> float | None:
        return getattr(self.config, "final_logit_softcapping", None)

    @property
    def experts(self) -> int:
        names = "num_experts", "num_local_experts", "n_routed_experts"
        return max(getattr(self.config, name, None) or 0 for name in names)

    @property
    def rope(self) -> dict[str, Any]:
        rope = getattr(self.config, "rope_parameters", None) or {}
        return rope.get("full_attention", rope)

    @property
    def longest_document(self) -> int:
        """LongRoPE and dynamic RoPE turn to other frequencies for a pack that has a longer one."""
        if self.rope.get("rope_type") == "dynamic":
            return self.config.max_position_embeddings
        if self.rope.get("rope_type") != "longrope":
            return self.max_positions
        key = "original_max_position_embeddings"
        return self.rope.get(key) or getattr(self.config, key, None) or self.max_positions

    @functools.cached_property
    def behaviour(self) -> dict[str, Any]:
        """The config's keys that decide the outputs.

        Those at their default are left out, since a later transformers may know more of them.
        """
        defaults = {}
        with contextlib.suppress(TypeError, ValueError):  # not every class has a default for all
            defaults = type(self.config)().to_dict()
        found = {
            key: value
            for key, value in self.config.to_dict().items()
            if not _INERT.fullmatch(key) and value != defaults.get(key)
        }
        if self.rope.get("rope_type") == "default":
            found.pop("max_position_embeddings", None)
        return json.loads(json.dumps(found, default=str))

    def plain(self, tokens: Tokens) -> Int[np.ndarray, " length"]:
        """With the target's own token in the rows of images."""
        return plain(tokens, self.vision.token if self.vision else 0)

    def sampler(self, asked: ServingConfig) -> Sampler:
        return served_sampler(asked, self.generation, self.stored_as[0])

    def lengths(self, asked: DataConfig) -> Lengths:
        pack_tokens = asked.pack_tokens or max(4096, asked.max_length or 0)
        max_length = asked.max_length or min(pack_tokens, self.longest_document)
        if max_length > self.max_positions:
            raise UserError(
                f"data.max_length={max_length} exceeds the target's {self.max_positions} positions."
            )
        return Lengths(pack_tokens, max_length)

    def encoder(self, asked: DataConfig, max_length: int, quietly: bool = False) -> Encoder:
        encoder = Encoder(
            self.tokenizer,
            self.stop_tokens,
            asked.thinking,
            max_length,
            self.config.vocab_size,
            asked.template_args,
            is_plain=self.template == NO_TEMPLATE,
            vision=self.vision,
        )
        for key in () if quietly else encoder.template.idle_settings():
            log.warning("%s has no effect on the prompts of this chat template", key)
        return encoder

    @contextlib.contextmanager
    def handling(self) -> Iterator[None]:
        """Turns what an unforeseen kind of model raises into an error of one line."""
        try:
            yield
        except (UserError, OSError):
            raise
        except Exception as error:
            if lacks_memory(error):
                raise
            raise UserError(
                f"Cannot handle {self.name}, a model of type {self.model_type}: "
                f"{type(error).__name__}: {first_line(error).rstrip('.')}. docs/targets.md lists "
                f"the families that work. {USE_SERVERS}"
            ) from error


@contextlib.contextmanager
def quiet_transformers() -> Iterator[None]:
    """Hides transformers' warnings and progress bars: we check and report the same things."""
    logging = transformers.logging
    with contextlib.ExitStack() as undo:
        undo.callback(logging.set_verbosity, logging.get_verbosity())
        if logging.is_progress_bar_enabled():
            undo.callback(logging.enable_progress_bar)
        logging.set_verbosity_error()
        logging.disable_progress_bar()
        yield


def target_of(asked: TargetConfig, with_tokenizer: bool = True, to_load: bool = True) -> TargetInfo:
    info = read_target(
        asked.model, asked.trust_remote_code, with_tokenizer, asked.chat_template, asked.base
    )
    if asked.base and not info.adapter:
        raise UserError(f"target.base is for an adapter, and {info.name} is a whole model.")
    if to_load and (info.adapter or not asked.servers):
        info.require_loadable()
    if info.adapter and asked.servers:
        raise UserError(
            f"target.servers need a whole model, and {info.name} is an adapter. Merge it, and "
            "serve and name the result."
        )
    if asked.precision:
        _check_fp8(asked)
    if asked.vision and info.tokenizer and takes_images(info.wrapper):
        name, revision = info.stored_as
        vision = Vision(name, {"revision": revision or "main"}, info.wrapper, info.tokenizer)
        loader = transformers.AutoModelForImageTextToText
        if info.adapter and info.loader is not loader:
            raise UserError(
                f"The data has images, and {info.name} adapts the text model alone. Merge it into "
                "the whole model, or skip those rows with target.vision=false."
            )
        info = dataclasses.replace(info, vision=vision, loader=loader)
    return dataclasses.replace(info, in_fp8=bool(asked.precision))


def _check_fp8(asked: TargetConfig) -> None:
    if asked.servers:
        raise UserError(
            "target.precision=fp8 is for a target in this process. Unset it, and start "
            "target.servers with --quantization fp8."
        )
    if asked.dtype == "fp32":
        raise UserError("target.precision=fp8 goes with target.dtype=bf16. Unset one of the two.")


@quiet_transformers()
def read_target(
    name: str,
    trust_remote_code: bool,
    with_tokenizer: bool = True,
    template: str | None = None,
    other_base: str | None = None,
) -> TargetInfo:
    """An adapter has its base's config, and its base's tokenizer unless it brings one."""
    name = _located(name, "target.model")
    try:
        folder = adapters.folder_with_adapter(name)
    except Exception as error:  # the hub raises many kinds
        raise load_error(name, error) from None
    base, adapter, options = name, None, dict[str, Any]()
    if folder and adapters.is_adapter(folder):
        adapter = adapters.read_adapter(folder, other_base)
        key = f"Set target.base, or in {folder / ADAPTER_CONFIG} mend base_model_name_or_path"
        base = _located(adapter.base, "target.base" if other_base else key)
        adapter, options = dataclasses.replace(adapter, base=base), {"revision": adapter.revision}

    def source_of(file: str) -> str:
        return str(folder) if adapter and folder and (folder / file).is_file() else base

    try:
        trust = {"trust_remote_code": trust_remote_code}
        config = transformers.AutoConfig.from_pretrained(base, **trust, **options)
        tokenizer: Any = None
        if with_tokenizer:
            source = source_of("tokenizer_config.json")
            of_base = options | {"config": config} if source == base else {}
            tokenizer = transformers.AutoTokenizer.from_pretrained(source, **trust, **of_base)
    except Exception as error:  # transformers and the hub raise many kinds
        raise load_error(base, error) from None

    text = config.get_text_config(decoder=True)
    if config.is_encoder_decoder or not getattr(text, "num_hidden_layers", 0) > 1:
        raise UserError(f"target.model: {name} is not a decoder-only model of two or more layers.")
    if with_tokenizer:
        beside = Path(source_of(adapters.TEMPLATE), adapters.TEMPLATE) if adapter else None
        own = str(beside) if beside and beside.parent == folder else None
        tokenizer.chat_template = chat_template(tokenizer, base, template or own)
    if adapter and adapter.vocab_size:  # it may have added tokens
        text.vocab_size = adapter.vocab_size
    if template and template != NO_TEMPLATE:
        template = str(Path(template).expanduser().absolute())
    generation = _generation_config(source_of("generation_config.json"), options)
    outer = None if generation is not None else getattr(config, "eos_token_id", None)
    stated = (
        getattr(text, "eos_token_id", None)
        if generation is None
        else generation.get("eos_token_id")
    )
    stops: set[Any] = {getattr(tokenizer, "eos_token_id", None), *_listed(stated)}
    causal = type(config) in transformers.MODEL_FOR_CAUSAL_LM_MAPPING
    causal &= not (adapter and adapter.is_of_wrapper)
    loader = transformers.AutoModelForCausalLM
    if not causal and type(config) in transformers.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING:
        loader = transformers.AutoModelForImageTextToText
    return TargetInfo(
        name=name,
        trust_remote_code=trust_remote_code,
        config=text,
        tokenizer=tokenizer,
        stop_tokens=frozenset({*stops, *_listed(outer)} - {None}),
        model_type=config.model_type,
        wrapper_stops=frozenset(set(_listed(outer)) - stops - {None}),
        loader=loader,
        wrapper=None if config is text else config,
        quantized=dict(_first_stated("quantization_config", config, text) or {}),
        ties_head=bool(_first_stated("tie_word_embeddings", config, text)),
        template=template,
        adapter=adapter,
        generation=(_generation_config(base, options) if adapter else generation) or {},
    )


def _generation_config(model: str, options: dict[str, Any]) -> dict[str, Any] | None:
    """Read as plain JSON, since transformers refuses some keys that its earlier releases wrote."""
    try:
        path = Path(str(transformers.utils.cached_file(model, "generation_config.json", **options)))
    except OSError:
        return None
    stated = read_json(path)
    if not all(
        type(token) is int or token is None for token in _listed(stated.get("eos_token_id"))
    ):
        raise UserError(f"{path}: eos_token_id must be a token's number, or a list of them.")
    return stated


def _located(name: str, key: str) -> str:
    """A hub id as it is, or a folder's whole path."""
    path = Path(name).expanduser()
    if not (path.exists() or name.startswith(("/", ".", "~")) or name.count("/") > 1):
        return name
    if not any((path / file).is_file() for file in ("config.json", ADAPTER_CONFIG)):
        raise UserError(f"{key}: {name} is not a folder with a config.json.")
    return str(path.absolute())


def _first_stated(key: str, *configs: Any) -> Any:
    return next(filter(None, (getattr(config, key, None) for config in configs)), None)


def is_router(weight_name: str) -> bool:
    return bool(re.search(r"\.(router|gate)\.(\w+\.)?weight$", weight_name))


def load_error(name: str, error: Exception) -> UserError:
    if "trust_remote_code" in str(error):
        return UserError(
            f"{name} needs its own Python code. If you trust it, set target.trust_remote_code=true."
        )
    return UserError(
        f"target.model: cannot load {name}: {first_line(error).rstrip('.')}. Give a hub id that "
        "you can reach, or a transformers folder with safetensors weights."
    )


def _listed(value: int | list[int] | None) -> list[Any]:
    return value if isinstance(value, list) else [value]
