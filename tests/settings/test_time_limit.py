"""What a time limit changes in the defaults. It is estimated, so nothing here runs."""

import re

import pytest

from dflash_jax.config.keys import build, settings_of
from dflash_jax.data.sources import find_data
from dflash_jax.errors import UserError
from dflash_jax.planning.gpus import cpu_with
from dflash_jax.planning.images import Images
from dflash_jax.settings.estimator import Estimator, Machine
from dflash_jax.settings.time_limit import fit_to_clock
from tests.settings.described import H100, TWO_CORES, target
from tests.tiny_models import chat, write_rows


def fit(shape, machine, minutes, given=None, data=None, writes=True, images=None):
    asked = {"train.minutes": minutes} | (given or {})
    return fit_to_clock(asked, {}, target(shape), machine, None, data, writes, images)


@pytest.mark.parametrize("writes", [True, False])
@pytest.mark.parametrize(("shape", "machine"), [("qwen3-8b", H100), ("135m", TWO_CORES)])
def test_too_short_a_time_is_refused_with_one_that_is_taken_and_not_far_too_long(
    shape, machine, writes
):
    with pytest.raises(UserError, match="too short") as refused:
        fit(shape, machine, 0.5, writes=writes)
    least = int(re.search(r"at least --minutes (\d+)", str(refused.value))[1])
    assert fit(shape, machine, least, writes=writes).eval_prompts >= 2
    with pytest.raises(UserError, match="too short"):
        fit(shape, machine, least / 3, writes=writes)


def test_a_gpu_with_time_keeps_every_default():
    usual = settings_of(build({}))
    assert fit("qwen3-8b", H100, 60).settings.items() <= usual.items()


def test_on_a_cpu_the_defaults_shrink_unless_their_group_is_given():
    assert build(fit("135m", TWO_CORES, 10).settings).drafter.layers == 2
    found = fit("135m", TWO_CORES, 60, {"drafter.block_size": 4, "optim.lr": 0.1}).settings
    assert "train.anchors" in found and not {"drafter.layers", "optim.name"} & found.keys()


def test_adapting_on_a_cpu_takes_small_steps_and_keeps_its_factor_of_the_rate():
    found = fit("135m", TWO_CORES, 5, {"optim.lr_factor": 0.1}, writes=False).settings
    assert found["optim.name"] == "adamw" and "optim.lr" not in found


def test_writing_leaves_a_short_run_the_time_to_start_unless_its_share_is_given():
    assert fit("135m", H100, 1.2).settings["train.writing_share"] < 0.25
    for found in (fit("135m", H100, 1.2, {"train.writing_share": 0.5}), fit("135m", H100, 10)):
        assert "train.writing_share" not in found.settings


def test_more_time_and_more_cores_buy_more_evaluation():
    faster = Machine(*cpu_with(32), 1, 1)
    given = {"data.eval_tokens": 64}
    few, *more = (
        fit("135m", machine, minutes, given).eval_prompts
        for machine, minutes in [(TWO_CORES, 10), (TWO_CORES, 40), (faster, 10)]
    )
    assert all(count > 3 * few for count in more)


@pytest.mark.parametrize("writes", [True, False])
def test_data_is_sampled_only_if_there_is_too_much_for_the_time(tmp_path, writes):
    def most_rows(rows, given=None):
        path = write_rows(tmp_path / "in.jsonl", [chat(f"{n}?", "a" * 200) for n in range(rows)])
        data = find_data("data.path", str(path))
        return fit("135m", TWO_CORES, 5, given, data, writes).settings.get("data.max_rows")

    assert 20 <= (most := most_rows(5000)) < 5000
    assert most_rows(20) is most_rows(5000, {"data.max_rows": 2 * most}) is None


def test_a_target_on_servers_takes_no_time_to_load():
    assert fit("qwen3-30b-a3b", H100, 1.8, {"target.servers": "http://127.0.0.1:1"}, writes=False)
    with pytest.raises(UserError, match="too short"):
        fit("qwen3-30b-a3b", H100, 1.8, writes=False)


TILED = Images(1, 17 * 64, 17 * 3 * 512**2, 1277)  # SmolVLM's chats about a square picture


def test_images_slow_writing_to_the_rate_that_smolvlm_reached():
    estimator = Estimator(build({}), target("135m"), H100, None, TILED)
    assert estimator.writing_rate == pytest.approx(653_730 / 89.2, rel=0.15)


def test_a_short_run_holds_out_fewer_prompts_with_images():
    seconds_each = 0.7  # estimated for SmolVLM's five passes; a tenth of the run is 24 s
    assert 10 < fit("135m", H100, 4, images=TILED).eval_prompts < 24 / seconds_each
    assert fit("135m", H100, 4).eval_prompts > 64 < fit("135m", H100, 15, images=TILED).eval_prompts


def test_no_more_images_are_read_than_the_target_can_see_in_half_the_time(tmp_path):
    path = write_rows(tmp_path / "in.jsonl", [chat(f"{n}?", "a") for n in range(5000)])
    given = {"data": find_data("data.path", str(path)), "writes": False}
    assert "data.max_rows" not in fit("135m", H100, 4, **given).settings
    assert 500 < fit("135m", H100, 4, **given, images=TILED).settings["data.max_rows"] < 120 * 12


def test_two_cores_are_expected_to_answer_a_third_to_all_of_the_tiles_that_they_did():
    one = Images(1, 64, 3 * 512**2, 220)
    estimator = Estimator(build({}), target("135m"), TWO_CORES, None, one)
    assert 441 / 3 < 0.55 * 25 * 60 * estimator.writing_rate / one.chat_tokens < 441
