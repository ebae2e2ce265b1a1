"""The drafter that a budget gets."""

import itertools

import pytest
import transformers

import dflash_jax
from dflash_jax.config.keys import build
from dflash_jax.config.schema import DrafterConfig
from dflash_jax.planning.decoding import Decoding
from dflash_jax.settings.architecture import derive_spec
from dflash_jax.settings.budget import budget_settings
from dflash_jax.target.info import TargetInfo
from scripts.benchmarks.shapes import TARGETS
from tests.settings.described import SMOLLM2

SHAPES = TARGETS | {"smollm2-1.7b": SMOLLM2}
del SHAPES["tiny"], SHAPES["qwen3-vl-8b"]


@pytest.mark.parametrize("shape", SHAPES)
def test_it_grows_to_the_papers_and_always_splits_over_eight_gpus(shape):
    config = transformers.AutoConfig.for_model(**SHAPES[shape])
    info = TargetInfo(shape, False, config, None, frozenset(), None, {})
    budgets = [0, *(10 ** (n / 4) for n in range(16, 37))]
    specs = [derive_spec(build(budget_settings({}, info, x)).drafter, info) for x in budgets]
    weights = [Decoding.of_drafter(spec).shared for spec in specs]
    assert weights == sorted(weights) and len(set(weights)) > 5
    assert specs[-1] == derive_spec(DrafterConfig(), info)
    for spec, gpus in itertools.product(specs, (2, 4, 8)):
        assert not (
            spec.heads % gpus or spec.intermediate_size % gpus or spec.heads % spec.kv_heads
        )
        assert not (spec.kv_heads % gpus and gpus % spec.kv_heads)


def test_the_time_or_the_data_decides_and_keys_and_the_paper_stand(tmp_path):
    transformers.AutoConfig.for_model(**SHAPES["smollm2-1.7b"]).save_pretrained(tmp_path)

    def drafter(config=None, tokens=None, **settings):
        plan = dflash_jax.plan_run(
            tmp_path, None, 1, "h200", tokens=tokens, config=config, settings=settings
        )
        return plan["drafter"]

    short, long = (drafter(**{"train.minutes": minutes}) for minutes in (5, 900))
    paper = drafter("paper", 1e6)
    assert short["weights"] < 0.5 * long["weights"] == 0.5 * paper["weights"]
    assert drafter(tokens=1e6, **{"train.minutes": 600})["weights"] < short["weights"]
    assert (short["drafter.layers"], long["drafter.layers"]) == (3, 5)
    assert drafter(tokens=1e6, **{"drafter.layer_types": ["full"] * 2})["drafter.layers"] == 2
    assert short["drafter.window"] and paper["drafter.window"] is None
    assert drafter(tokens=1e6, **{"train.follow_budget": False}) == paper
    assert drafter(tokens=1e6, **{"drafter.block_size": 12})["drafter.block_size"] == 12


@pytest.mark.parametrize(
    "recipe, tokens, settings, is_drilled",
    [
        ("best", None, {"train.minutes": 5}, True),
        ("best", 1e7, {}, True),
        ("best", 1e7, {"train.drills": False}, False),
        ("best", 1e7, {"train.steps": 200}, False),
        ("best", 1e7, {"train.minutes": 1}, False),
        ("best", 1e5, {}, False),
        ("best", 1e9, {}, False),
        (None, 1e7, {}, True),
        (None, 1e7, {"drafter.kind": "dspark"}, False),
        ("paper", 1e7, {}, False),
    ],
)
def test_drills_are_chosen_and_planned_for_where_they_are_a_small_part_of_the_run(
    tmp_path, recipe, tokens, settings, is_drilled
):
    transformers.AutoConfig.for_model(**SHAPES["smollm2-1.7b"]).save_pretrained(tmp_path)

    def start(settings):
        plan = dflash_jax.plan_run(
            tmp_path, None, 1, "h200", tokens=tokens, config=recipe, settings=settings
        )
        return plan["job"]["parts_seconds"]["start"]

    longer = start(settings) - start(settings | {"train.drills": False})
    assert 8 < longer < 40 if is_drilled else longer == 0
