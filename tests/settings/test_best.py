"""The `best` recipe: what it chooses, what it yields to, and that a run keeps its choice."""

import json
import types

import pytest
import transformers

from dflash_jax.config.keys import build, check
from dflash_jax.config.stored import read_stored
from dflash_jax.formats.engine import read_export
from dflash_jax.formats.serving import serving, serving_commands
from dflash_jax.run import placement
from dflash_jax.run.request import read_request
from dflash_jax.run.stages.settle import settle
from dflash_jax.runtime.cluster import Cluster
from dflash_jax.settings.architecture import derive_spec
from dflash_jax.settings.best import best_settings
from dflash_jax.target.info import TargetInfo, target_of
from tests.command_line import arguments, invoke


def chosen(hidden, given=None):
    info = types.SimpleNamespace(config=types.SimpleNamespace(hidden_size=hidden))
    return best_settings({"train.best": True} | (given or {}), info)


def succeeds(*words):
    result = invoke(*words)
    assert result.exit_code == 0, result.output
    return result


@pytest.mark.parametrize("hidden", [32, 576, 1000, 2056, 4096])
def test_its_choices_are_valid_settings_for_a_target_of_any_width(hidden):
    config = transformers.Qwen3Config(
        hidden_size=hidden, num_attention_heads=4, num_key_value_heads=4
    )
    info = TargetInfo("", False, config, None, frozenset(), None, {})
    spec = derive_spec(build(check(chosen(hidden))).drafter, info)
    assert serving(spec, "qwen3") == (["vLLM", "SGLang"], [])


@pytest.mark.parametrize("given", [{"drafter.kind": "dflash"}, {"drafter.vocabulary": 99}])
def test_a_plain_drafter_keeps_the_rest_of_the_recipe(given):
    assert chosen(576, given) | {"drafter.kind": "dflash2"} == chosen(576)


@pytest.mark.parametrize(
    ("given", "left_out"),
    [
        ({"train.best": False, "train.follow_budget": False}, ""),
        ({"train.best": False}, ("drafter.kind", "loss.")),
        ({"drafter.init_from": "old"}, ("drafter.", "optim.", "loss.terms")),
        ({"drafter.window": None}, ("drafter.window", "drafter.causal")),
        ({"drafter.layer_types": ["full"]}, "drafter.window"),
        ({"drafter.vocabulary": 99}, "drafter.kind"),
        ({"drafter.kind": "dspark"}, "loss.terms"),
        ({"loss.labels": "target"}, "loss.terms"),
        ({"loss.vocabulary": "all"}, "loss.vocabulary"),
    ],
)
def test_it_yields_to_what_is_given(given, left_out):
    def chooses_it(given):
        keys = chosen(576, given) | chosen(4096, given)
        return any(key.startswith(left_out) for key in keys)

    assert chooses_it({}) and not chooses_it(given)


@pytest.mark.parametrize(
    ("kind", "card", "given", "is_fp8"),
    [
        ("llama", "h200", {}, True),
        ("llama", "a100", {}, False),
        ("llama", "NVIDIA A10G", {}, False),
        ("qwen3_moe", "h200", {}, False),
        ("llama", "h200", {"train.best": False}, False),
        ("llama", "h200", {"target.dtype": "bf16"}, False),
        ("llama", "h200", {"target.precision": None}, False),
        ("llama", "h200", {"generate.server": "http://127.0.0.1:1"}, False),
    ],
)
def test_the_target_writes_in_fp8_only_where_that_is_known_to_work(
    tmp_path, monkeypatch, kind, card, given, is_fp8
):
    monkeypatch.setattr(placement, "usable_gpus", lambda named: [80e9])
    monkeypatch.setattr(placement, "gpu_name", lambda: card)
    transformers.AutoConfig.for_model(kind).save_pretrained(tmp_path)
    asked = {"target.model": str(tmp_path), "train.best": True, "train.minutes": 30} | given
    request = read_request(check(asked | {"out": str(tmp_path / "run")}), None, "--minutes")
    info = target_of(request.config.target, with_tokenizer=False)
    job = settle(request, info, placement.find_machine(request.config, Cluster()))
    assert job.info.in_fp8 == (job.config.target.precision == "fp8") == is_fp8


def test_all_engines_serve_it_and_a_later_release_resumes_it_unchanged(tiny, tmp_path, monkeypatch):
    out = tmp_path / "run"
    planned = json.loads(succeeds("plan", "best", *arguments(tiny, out), "--json").stdout)
    assert "best: " in succeeds("train", "best", *arguments(tiny, out)).output
    stored, export = read_stored(out / "config.yaml"), read_export(out / "export")
    assert {key: stored[key] for key in chosen(32)} == chosen(32) and stored["drafter.layers"] == 1
    assert planned["drafter"]["drafter.window"] == 256
    commands = serving_commands(export.spec, {"target_model_type": "qwen3"}, "model", "drafter")
    assert commands.keys() == {"vLLM", "SGLang", "llama.cpp"}

    monkeypatch.setattr("dflash_jax.settings.best._window", lambda hidden: {"drafter.window": 8})
    succeeds("train", "best", *arguments(tiny, out, {"train.steps": 5}))
    assert read_stored(out / "config.yaml") == stored | {"train.steps": 5}
