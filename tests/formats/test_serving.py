"""An export means the same to an engine as to us, and is offered only to engines that serve it."""

import dataclasses
import json

import pytest
import transformers

from dflash_jax.commands.export import export
from dflash_jax.config.schema import DrafterConfig
from dflash_jax.drafter.variants.dflash import DFlash
from dflash_jax.drafter.variants.dflash2 import DFlash2
from dflash_jax.drafter.variants.dspark import DSpark
from dflash_jax.drafter.variants.lilicorr import LiLiCorr
from dflash_jax.errors import UserError
from dflash_jax.formats.engine import read_export
from dflash_jax.formats.engine_config import config_of, spec_of
from dflash_jax.formats.serving import serving, serving_commands
from dflash_jax.settings.architecture import derive_spec
from dflash_jax.target.info import read_target
from tests.command_line import invoke, refusal, train
from tests.formats.test_imports import FITS, released
from tests.numeric import SPEC, spec_with
from tests.tiny_models import SLIDING, save_target

BOTH = ["vLLM", "SGLang"]


@pytest.mark.parametrize(
    ("model_type", "variant", "engines"),
    [
        ("qwen3", DFlash(), BOTH),
        ("qwen2", DFlash(), ["vLLM"]),
        ("qwen3_vl_moe", DFlash(), BOTH),
        ("qwen3", DSpark(0), ["vLLM"]),
        ("lfm2", DFlash(), ["SGLang"]),
        *(
            (kind, DFlash(), [])
            for kind in ("gemma", "gemma2", "gemma3", "mixtral", "cohere", "glm4")
        ),
        ("muse_glimmer", DFlash(), ["vLLM"]),
        ("muse_glimmer", DSpark(8), ["vLLM"]),
        ("muse_glimmer", DFlash2(3, 8, 8, 4), BOTH),
        ("gemma4", DFlash2(3, 8, 8, 4), BOTH),
        ("gemma4", DSpark(8), ["vLLM"]),
        ("qwen3", LiLiCorr(), BOTH),
        ("muse_glimmer", LiLiCorr(), ["vLLM"]),
    ],
)
def test_commands_are_given_only_for_engines_that_serve_it(model_type, variant, engines):
    spec = spec_with(variant=variant, causal=False, scaling_target="gemma" in model_type)
    notes = {"target_model_type": model_type, "trust_remote_code": True}
    commands = serving_commands(spec, notes, "T", "F")
    llama_cpp = commands.pop("llama.cpp", "")
    assert llama_cpp.endswith(f"--spec-draft-n-max {spec.drafted}") == (
        model_type in ("qwen3", "lfm2", "gemma4")
    )
    assert list(commands) == engines and bool(serving(spec, model_type).caveats) == (
        engines != BOTH
    )
    for engine, command in commands.items():
        assert command.startswith(f"{engine.lower()} serve ")
        assert command.endswith(" --trust-remote-code")


def test_what_the_settings_show_is_said_before_the_target_writes(tiny, tmp_path):
    asked = {"data.answers": "target", "generate.max_new_tokens": 8, "drafter.vocabulary": 32}
    asked |= {"loss.gamma": 4, "loss.weighting": "dpace"}
    early, _ = train(tiny, tmp_path / "run", asked).stdout.split("writing chats", 1)
    assert "serving: SGLang" in early and "loss.gamma has no effect" in early


def test_gemma_trains_on_raw_rows_and_hears_first_that_no_engine_serves_it(tiny, tmp_path):
    target = save_target(tmp_path / "model", "gemma3_text", **SLIDING)
    output = train(tiny, tmp_path / "run", {"target.model": target}).stdout
    assert output.index("No engine is known to serve") < output.index("reading the data")
    config = json.loads((tmp_path / "run" / "export" / "config.json").read_text())
    assert config["dflash_config"]["input_embedding_scale"] == 1.0
    assert not read_export(tmp_path / "run" / "export").target_rows
    assert not export(str(tmp_path / "run"), str(tmp_path / "x"), None, None, False).commands

    theirs = released(tmp_path / "theirs", spec_with(**FITS))  # which states no scale
    words = "--target", target, "--data", tiny / "chats.jsonl", "--prompts", 1
    assert invoke("eval", theirs, *words, "--max-new-tokens", 8).exit_code == 0


@pytest.mark.parametrize("hidden", [1152, 2048, 2560, 3840, 5120, 5376, 7168])
def test_derived_heads_split_over_2_4_and_8_gpus(tiny, hidden):
    config = transformers.Qwen3Config(hidden_size=hidden, head_dim=256, num_hidden_layers=4)
    info = dataclasses.replace(read_target(str(tiny / "model"), False), config=config)
    spec = derive_spec(DrafterConfig(), info)
    assert spec.heads % spec.kv_heads == 0 and spec.heads * spec.head_dim >= hidden
    for gpus in (2, 4, 8):  # engines copy key heads that are fewer than the GPUs
        assert spec.heads % gpus == 0 and 0 in (spec.kv_heads % gpus, gpus % spec.kv_heads)


@pytest.mark.parametrize(
    "stated",
    [
        {"rope_is_neox_style": False},
        {"use_gemma_norm": True},
        {"rope_dim": 8},
        {"no_rope_layers": [1, 0]},
    ],
)
def test_a_key_that_we_would_lose_is_refused_by_name(stated):
    config = config_of(SPEC, "float32")
    for changed in (config | stated, config | {"dflash_config": config["dflash_config"] | stated}):
        with pytest.raises(UserError, match=next(iter(stated))):
            spec_of(changed, "c")


def test_a_mask_embedding_beside_the_weights_is_refused(tmp_path):
    (released(tmp_path / "theirs", SPEC) / "mask_embedding.pt").touch()
    assert "mask_embedding.pt" in refusal("export", tmp_path / "theirs", tmp_path / "ours")


def test_taps_are_never_guessed(tmp_path):
    folder = released(
        tmp_path / "theirs",
        spec_with(target_depth=12),
        lambda c: c["dflash_config"].pop("target_layer_ids"),
    )
    assert "target_layer_ids is missing" in refusal("export", folder, tmp_path / "ours")


def test_sliding_layers_are_stated_to_be_causal_or_a_mix_is_pointed_out():
    assert config_of(spec_with(windows=(6, 6)), "float32")["is_causal"] is True
    assert "llama.cpp cannot serve a mix" in serving(SPEC, "qwen3").caveats[0]


@pytest.mark.parametrize(("kind", "causal"), [("dflash", None), ("dflash2", False)])
def test_speculators_sliding_layers_have_their_kinds_default(kind, causal):
    layers = config_of(SPEC, "float32")
    del layers["dflash_config"]
    config = {
        "speculators_model_type": kind,
        "transformer_layer_config": layers,
        "aux_hidden_state_layer_ids": [1, 3],
        "block_size": 4,
        "mask_token_id": 96,
    }
    assert spec_of(config, "c").causal is causal


def test_sglang_is_told_dsparks_smaller_block_and_llama_cpp_has_its_prerequisites():
    gain = {"card": "h100", "context": 1, "by_tokens": [], "gain_ends": None}
    notes = {"gain": gain | {"speedup": [{"concurrency": 1, "tokens": 2, "speedup": 2}]}}
    commands = serving_commands(spec_with(variant=DSpark(8), causal=False), notes, "T", "F")
    assert commands["SGLang"].endswith("dspark-block-size 2 --speculative-num-draft-tokens 3")
    assert all(word in commands["llama.cpp"] for word in ("b11434", "requirements.txt", "8080"))
