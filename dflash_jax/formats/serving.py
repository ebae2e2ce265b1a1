"""Which engines can serve a drafter with its target, and the commands that do.

This is read from the sources of vLLM 0.36, SGLang 1.0 and llama.cpp.
"""

import json
import re
import shlex
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.errors import UserError
from dflash_jax.formats.notes import is_hub_id
from dflash_jax.formats.setup import MERGED, as_it_is, serving_setup
from dflash_jax.formats.tuning import Options

# An engine needs a target that hands out its layers' states. By the target's `model_type`:
_BOTH = """llama llama4_text mistral ministral3 phi3 qwen3 qwen3_moe qwen3_next qwen3_vl
    qwen3_vl_moe qwen3_5 qwen3_5_text qwen3_5_moe qwen3_5_moe_text gemma4 gemma4_text
    gemma4_unified gpt_oss deepseek_v2 deepseek_v3 deepseek_v32 glm_moe_dsa nemotron_h
    mimo_v2_flash laguna muse_glimmer"""
_VLLM = """qwen2 qwen2_moe qwen2_5_vl llama4 mistral3 glm granite granitemoe minimax_m2 olmo
    olmo2 olmo3 olmoe phi smollm3 seed_oss apertus cohere2_moe deepseek_v4 kimi_linear"""
_SGLANG = "lfm2 lfm2_moe lfm2_vl glm4_moe_lite"
_NEITHER = """gemma gemma2 gemma3 gemma3_text gemma3n gemma3n_text mixtral cohere cohere2 glm4
    glm4_moe exaone4 granitemoehybrid falcon_h1 gpt2 opt"""
_SGLANG_WITH_DSPARK = "deepseek_v4", "kimi_linear"
_LLAMA_CPP = r"llama|mistral|qwen3(?!_vl_moe)\w*|gemma4\w*|gpt_oss|granite|lfm2"

_LLAMA_CPP_NEEDS = """\
# Needs llama.cpp b11434 or later, and its requirements.txt for the converter.
# The server listens on port 8080.
"""


class Serving(NamedTuple):
    engines: list[str]  # of vLLM and SGLang
    caveats: list[str]  # why either is left out, and what else a user should know


def serving(spec: DrafterSpec, model_type: str | None) -> Serving:
    obstacles = {
        "vLLM": _vllm_obstacle(spec, model_type),
        "SGLang": _sglang_obstacle(spec, model_type),
    }
    engines = [engine for engine, obstacle in obstacles.items() if not obstacle]
    caveats = [f"{engine} {obstacle}." for engine, obstacle in obstacles.items() if obstacle]
    if not engines:
        caveats.insert(0, "No engine is known to serve this drafter.")
    if model_type in _NEITHER.split() and model_type != "gemma":
        caveats.append("vLLM's --model-impl transformers may do.")
    if model_type and model_type not in f"{_BOTH} {_VLLM} {_SGLANG} {_NEITHER}".split():
        caveats.append(
            f"Neither vLLM nor SGLang is known to serve a drafter for {model_type} targets."
        )
    if spec.causal is None and any(spec.windows):
        caveats.append("llama.cpp cannot serve a mix of causal and bidirectional layers.")
    return Serving(engines, caveats)


def _vllm_obstacle(spec: DrafterSpec, model_type: str | None) -> str | None:
    if model_type == "gemma":  # which it runs through transformers
        return "would scale the embeddings otherwise than this drafter was trained with"
    if model_type in f"{_SGLANG} {_NEITHER}".split():
        return f"does not give a drafter the layers of a {model_type} target"
    if spec.embedding_scale != 1 and spec.variant.name in ("dflash2", "lilicorr"):
        return "would scale this drafter's embeddings twice"
    return None


def _sglang_obstacle(spec: DrafterSpec, model_type: str | None) -> str | None:
    is_dspark = spec.variant.name == "dspark"
    if model_type in f"{_VLLM} {_NEITHER}".split() and not (
        is_dspark and model_type in _SGLANG_WITH_DSPARK
    ):
        return f"does not give a drafter the layers of a {model_type} target"
    if getattr(spec.variant, "markov_rank", None) == 0:
        return "serves no DSpark drafter without a Markov head"
    if spec.vocabulary.tokens:
        return "does not serve a reduced vocabulary"
    if model_type == "muse_glimmer" and spec.variant.name != "dflash2":
        return f"taps a muse_glimmer target one layer early for {spec.variant.name}"
    # It applies the target's own factor for DSpark, and none for the other kinds.
    if spec.scaling_target and is_dspark == (spec.embedding_scale == 1):
        return "would scale the embeddings otherwise than this drafter was trained with"
    return None


def serving_commands(
    spec: DrafterSpec,
    notes: Mapping[str, Any],
    target: str,
    folder: str,
    shown: Callable[[str, str], str] = as_it_is,
) -> dict[str, str]:
    """A shell command for each engine that can serve the drafter. `notes` are the export's.

    It has the options that `tune` has found, or else those that the run's estimate favours.
    `shown` is as for `serving_setup`.
    """
    method = spec.variant.method
    tokens = Options.estimated(notes, spec.drafted).tokens
    setup = serving_setup(notes, shown)
    target = setup.model or target
    options = Options.printed(notes, spec.drafted).speculative_config(method, folder)
    sglang = {
        "--model-path": target,
        "--speculative-algorithm": method.upper(),
        "--speculative-draft-model-path": folder,
    }
    if method == "dspark":  # or it takes the config's block, and refuses any other number
        sglang["--speculative-dspark-block-size"] = str(tokens)
    sglang["--speculative-num-draft-tokens"] = str(tokens + 1)
    words = {
        "vLLM": ["vllm", "serve", target, "--speculative-config", json.dumps(options)],
        "SGLang": ["sglang", "serve", *(word for flag in sglang.items() for word in flag)],
    }
    remote = _remote_code(notes)
    engines = serving(spec, model_type_of(notes)).engines
    commands = {
        e: shlex.join(words[e] + setup.flags[e] + remote) for e in engines if e in setup.flags
    }
    if _suits_llama_cpp(spec, model_type_of(notes)) and "llama.cpp" in setup.flags:
        commands["llama.cpp"] = _llama_cpp_commands(
            target, folder, tokens, setup.flags["llama.cpp"]
        )
    return commands


def vllm_arguments(notes: Mapping[str, Any]) -> list[str]:
    """What follows `vllm serve` for the target alone."""
    setup = serving_setup(notes)
    if setup.model == MERGED:
        raise UserError(" ".join(setup.caveats))
    return [setup.model or notes["target"], *setup.flags["vLLM"], *_remote_code(notes)]


def _remote_code(notes: Mapping[str, Any]) -> list[str]:
    return ["--trust-remote-code"] if notes.get("trust_remote_code") is True else []


def _suits_llama_cpp(spec: DrafterSpec, model_type: str | None) -> bool:
    is_mixed = spec.causal is None and any(spec.windows)
    is_reduced = spec.vocabulary.tokens and spec.variant.name != "dspark"
    has_layers = re.fullmatch(_LLAMA_CPP, model_type or "llama")
    return bool(has_layers) and not (is_mixed or is_reduced or spec.embedding_scale != 1)


def _llama_cpp_commands(target: str, folder: str, tokens: int, flags: list[str]) -> str:
    """llama.cpp's converter reads folders, so a target on the hub is fetched first."""
    fetching = [["hf", "download", target, "--local-dir", "target"]] * is_hub_id(target)
    target, convert = "target" if fetching else target, ["python", "convert_hf_to_gguf.py"]
    steps = [
        *fetching,
        [*convert, target, "--outfile", "target.gguf"],
        [*convert, folder, "--target-model-dir", target, "--outfile", "drafter.gguf"],
        [
            "llama-server",
            "-m",
            "target.gguf",
            "-md",
            "drafter.gguf",
            "--spec-draft-n-max",
            str(tokens),
            *flags,
        ],
    ]
    return _LLAMA_CPP_NEEDS + " &&\n  ".join(map(shlex.join, steps))


def model_type_of(notes: Mapping[str, Any]) -> str | None:
    found = notes.get("target_model_type")
    return found if isinstance(found, str) and found.replace("-", "_").isidentifier() else None
