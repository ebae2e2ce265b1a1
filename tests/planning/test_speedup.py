"""The estimate of served speed-ups."""

import dataclasses

import numpy as np
import pytest
import transformers

from dflash_jax.config.sampler import GREEDY, Sampler
from dflash_jax.config.schema import DrafterConfig
from dflash_jax.formats.gain import Gain
from dflash_jax.planning.decoding import Decoding
from dflash_jax.planning.gpus import CPU, GPUS, read_gpu
from dflash_jax.planning.speedup import Engine, lengths_for
from dflash_jax.settings.architecture import derive_spec
from dflash_jax.settings.sizes import engine_for
from dflash_jax.target.info import TargetInfo
from dflash_jax.target.size import decoding_counts
from scripts.benchmarks import serving
from scripts.benchmarks.shapes import TARGETS
from tests.settings.described import SMOLLM2

LOADS = 1, 8, 32
DENSE = Decoding(36, 4096, 7_568_000_000, ((2048, None),) * 36)
DRAFTER = Decoding(5, 4096, 1_670_000_000, ((2048, None),) * 5)
LENGTHS = (1 + np.cumsum(0.75 ** np.arange(1, 16))).tolist()


MODELS = TARGETS | {
    "llama-3.1-8b": {
        "model_type": "llama",
        "intermediate_size": 14336,
        "num_key_value_heads": 8,
        "vocab_size": 128256,
    },
    "smollm2-1.7b": SMOLLM2,
    "smollm2-135m": {
        "model_type": "llama",
        "hidden_size": 576,
        "intermediate_size": 1536,
        "num_hidden_layers": 30,
        "num_attention_heads": 9,
        "num_key_value_heads": 3,
        "vocab_size": 49152,
    },
}


def estimate(model, card, context, tokens, requests, accept_length, sampler=GREEDY, **drafter):
    config = transformers.AutoConfig.for_model(**MODELS[model])
    info = TargetInfo(model, False, config, None, frozenset(), None, {})
    spec = derive_spec(DrafterConfig(**drafter), info)
    engine = engine_for(info, spec, read_gpu(card, cpu_too=True)[1], context)
    return accept_length / dataclasses.replace(engine, sampler=sampler).break_even(requests, tokens)


@pytest.mark.parametrize(
    ("kind", "tokens", "accept_length", "measured"),
    [
        ("dflash", 7, 3, [2.32, 2.20, 1.63]),
        ("dflash", 15, 6, [4.42, 3.94, 1.95]),
        ("dflash2", 15, 6, [4.38, 3.69, 1.86]),
    ],
)
def test_it_is_within_a_tenth_of_what_vllm_gave_on_an_h200(kind, tokens, accept_length, measured):
    found = [estimate("qwen3-8b", "h200", 224, tokens, n, accept_length, kind=kind) for n in LOADS]
    assert found == pytest.approx(measured, rel=0.1)


@pytest.mark.parametrize(
    ("temperature", "accept_length", "measured"), [(0, 2.909, 1.91), (1, 2.292, 1.54)]
)
def test_it_is_as_near_on_the_reference_task_at_one_request(temperature, accept_length, measured):
    """The means over its four files."""
    slim = {"layers": 3, "intermediate_size": 2048, "heads": 16, "kv_heads": 4, "kind": "dflash2"}
    sampler = Sampler(temperature)
    found = estimate("smollm2-1.7b", "h200", 377, 7, 1, accept_length, sampler, **slim)
    assert found == pytest.approx(measured, rel=0.07)


@pytest.mark.parametrize(
    ("kind", "measured"), [("dflash", [1.84, 2.70, 3.68]), ("dflash2", [1.78, 2.64, 3.57])]
)
def test_it_is_as_near_for_experts_that_vllm_routed_at_random(kind, measured):
    config = transformers.AutoConfig.for_model(**TARGETS["qwen3-30b-a3b"])
    info = TargetInfo("", False, config, None, frozenset(), None, {})
    engine = serving.estimate(info, serving.Case(kind, 15, 6), GPUS["h200"])
    assert [6 / engine.break_even(n, 15) for n in LOADS] == pytest.approx(measured, rel=0.1)


def test_dflash2_costs_what_vllm_showed_beside_a_plain_drafter():
    plain, own = (
        estimate("qwen3-8b", "h200", 224, 15, 32, 6, kind=k) for k in ("dflash", "dflash2")
    )
    assert own / plain == pytest.approx(9769.6 / 10244.3, abs=0.02)


# The paper's figures precede SGLang's pull request 23000, which made its rounds 27% shorter.
SINCE = 1 / 0.73


@pytest.mark.parametrize(
    ("model", "card", "layers", "context", "tokens", "requests", "accept_length", "published"),
    [
        # SGLang's issue 29244, on an A800
        ("qwen3-8b", "a100", 5, 300, 15, 1, 2.8, 162 / 88),
        ("qwen3-30b-a3b", "a100", 5, 300, 15, 1, 2.0, 93 / 146),
        # the quick start's drafter in llama.cpp
        ("smollm2-135m", "cpu", 2, 100, 7, 1, 1.666, 24 / 40),
        ("smollm2-135m", "cpu", 2, 100, 3, 1, 1.637, 32 / 40),
        ("smollm2-135m", "cpu", 2, 100, 1, 1, 1.427, 31 / 40),
        # arXiv 2602.06036, tables 3 and 4
        ("qwen3-8b", "b200", 5, 500, 15, 1, 8.01, 5.1 * SINCE),
        ("qwen3-8b", "b200", 5, 500, 15, 32, 8.01, 2.8 * SINCE),
        ("qwen3-30b-a3b", "b200", 8, 300, 15, 1, 8.09, 3.5 * SINCE),
        ("llama-3.1-8b", "b200", 5, 300, 9, 1, 4.32, 2.4 * SINCE),
        ("llama-3.1-8b", "b200", 5, 300, 9, 32, 4.32, 1.6 * SINCE),
    ],
)
def test_it_is_within_a_quarter_of_other_engines(
    model, card, layers, context, tokens, requests, accept_length, published
):
    shape = {"layers": layers, "block_size": tokens + 1}
    found = estimate(model, card, context, tokens, requests, accept_length, **shape)
    assert found == pytest.approx(published, rel=0.25)


def counts(**fields):
    config = transformers.AutoConfig.for_model(**fields)
    return Decoding(**decoding_counts(TargetInfo("", False, config, None, frozenset(), None, {})))


def test_counts_are_those_on_the_models_cards():
    moe = counts(model_type="qwen3_moe", num_hidden_layers=48, head_dim=128)  # Qwen3-30B-A3B
    embedding = 151936 * 2048
    assert moe.weight_bytes(1) + embedding == pytest.approx(30.5e9, rel=0.01)
    assert moe.weight_bytes(1, requests=1) + embedding == pytest.approx(3.3e9, rel=0.02)
    assert moe.cache_bytes(2, 1) == 96 * 1024
    sliding = counts(model_type="gpt_oss")  # 18 full layers, and 18 with a window of 128
    assert sliding.cache_bytes(1, 1000) == 18 * (1000 + 128) * 2 * 8 * 64
    hybrid = counts(model_type="qwen3_next")  # 36 of 48 layers have 32 states of 128 by 128
    assert (hybrid.state, len(hybrid.caches)) == (36 * 32 * 128 * 128, 12)


def test_the_gain_and_the_best_number_fall_with_the_load_and_a_long_cache_delays_that():
    engine = Engine(DENSE, DRAFTER, GPUS["h100"], 300)
    gain = engine.gain("h100", LENGTHS)
    one, _, many = gain.speedup
    assert one.speedup > many.speedup > 1 and one.tokens > many.tokens
    assert one.speedup == max(x / engine.break_even(1, n) for n, x in enumerate(LENGTHS, 1))
    ends = gain.gain_ends
    assert engine.best(ends, LENGTHS).speedup <= 1 < engine.best(int(0.85 * ends), LENGTHS).speedup
    assert dataclasses.replace(engine, context=8000).gain("h100", LENGTHS).gain_ends is None


def test_a_drafter_that_does_not_pay_is_said_not_to():
    gain = Engine(DENSE, DRAFTER, CPU[1], 300).gain(CPU[0], [1.1] * 15)
    assert gain.verdict.startswith("For greedy requests this drafter would not pay on 2 CPU cores")
    assert gain.verdict.endswith(": it would make serving slower.")
    assert (gain.gain_ends, gain.best_tokens) == (1, 1)
    assert Engine(DENSE, DRAFTER, GPUS["rtx-4090"]._replace(memory=6e9), 9).gpus == 4


@pytest.mark.parametrize("damage", [{"card": "<script>"}, {"speedup": []}, {"context": "x"}])
def test_a_damaged_estimate_in_an_export_counts_as_none(damage):
    sound = Engine(DENSE, DRAFTER, GPUS["h100"], 300).gain("h100", LENGTHS).model_dump()
    assert Gain.noted({"gain": sound}) and not Gain.noted({"gain": sound | damage})


def test_lengths_by_tokens_are_those_of_a_constant_chance():
    assert lengths_for(1 + 0.5 + 0.25 + 0.125, 3) == pytest.approx([1.5, 1.75, 1.875])
