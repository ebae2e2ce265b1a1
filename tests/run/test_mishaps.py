"""Everyday mishaps around a run folder lose nothing, and mislead nobody."""

import json
import re
import shutil

import numpy as np
import pytest
import yaml

from dflash_jax.formats.engine import read_export
from tests.command_line import arguments, invoke, metrics, refusal, snapshot, train
from tests.numeric import assert_equal
from tests.tiny_models import chat, write_rows

TEN = {"train.steps": 10, "optim.lr": "1e-2", "data.feature_cache": "true"}
YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 128}


@pytest.fixture(scope="module")
def finished(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("finished") / "run"
    train(tiny, out, TEN)
    return out


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def edited_target(tiny, folder, **changes):
    config = json.loads((tiny / "model" / "config.json").read_text())
    shutil.copytree(tiny / "model", folder)
    (folder / "config.json").write_text(json.dumps(config | changes))
    return folder


def test_without_its_checkpoints_a_run_does_not_start_again(tiny, run):
    shutil.rmtree(run / "checkpoints")
    before = snapshot(run)
    line = refusal("train", *arguments(tiny, run, TEN))
    assert "another --out" in line and "drafter.init_from" in line and snapshot(run) == before


def test_a_new_export_replaces_only_its_own_files_and_goes_through_links(tiny, run, tmp_path):
    (run / "export").rename(tmp_path / "elsewhere")
    (run / "export").symlink_to(tmp_path / "elsewhere")
    (run / "export" / "NOTES.txt").write_text("mine")
    other_prompts = {"data.eval_path": write_rows(tmp_path / "p.jsonl", [chat("new?")])}
    train(tiny, run, TEN | other_prompts | {"train.steps": 12})
    notes = json.loads((tmp_path / "elsewhere" / "config.json").read_text())["dflash_jax"]
    assert notes["step"] == 12 and (run / "export").is_symlink()
    assert (run / "export" / "NOTES.txt").read_text() == "mine"


def test_export_writes_into_a_folder_that_cannot_itself_be_replaced(run, tmp_path):
    (tmp_path / "disk").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "disk")
    inode = (tmp_path / "disk").stat().st_ino  # as that of a mount point, it must stay
    for _ in range(2):
        assert invoke("export", run, tmp_path / "link").exit_code == 0
    assert sorted(path.name for path in tmp_path.iterdir()) == ["disk", "link", "run"]
    assert (tmp_path / "link").is_symlink() and (tmp_path / "disk").stat().st_ino == inode
    assert_equal(read_export(tmp_path / "disk").weights, read_export(run / "export").weights)


@pytest.mark.parametrize("name", ["export/mine", "tokens/mine", "report.html"])
def test_a_copied_config_does_not_make_a_folder_a_run(finished, tmp_path, name):
    shutil.copy(finished / "config.yaml", tmp_path)
    (tmp_path / name).parent.mkdir(exist_ok=True)
    (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    assert "is not a run" in refusal("train", tmp_path / "config.yaml", "--out", tmp_path)
    assert snapshot(tmp_path) == before


def test_a_targets_config_counts_for_resuming_and_for_both_caches(tiny, run, tmp_path):
    rope = YARN | {"rope_theta": 1e4}
    stretched = {"target.model": edited_target(tiny, tmp_path / "yarn", rope_parameters=rope)}
    assert "in its config.json was" in refusal("train", *arguments(tiny, run, TEN | stretched))
    harmless = {"target.model": edited_target(tiny, tmp_path / "same", use_cache=False)}
    train(tiny, run, TEN | harmless)

    shared = {"data.feature_cache": run / "features", "train.steps": 0}
    shutil.copytree(run / "answers", tmp_path / "other" / "answers")
    train(tiny, tmp_path / "other", TEN | stretched | shared)
    assert len([*(run / "features").iterdir()]) == 2
    assert len([*(tmp_path / "other" / "answers").iterdir()]) == 2 * 2  # greedy and sampled


def test_a_damaged_feature_cache_is_mended_before_it_is_trained_on(tiny, run):
    [path] = run.glob("features/*/features.bin")
    whole = np.fromfile(path, np.float32)
    np.where(np.arange(len(whole)) < len(whole) // 2, whole, 0).astype(np.float32).tofile(path)
    assert "documents are damaged" in train(tiny, run, TEN | {"train.steps": 11}).stdout
    np.testing.assert_allclose(np.fromfile(path, np.float32), whole, rtol=1e-4, atol=1e-4)


def test_held_out_rows_stay_held_out(tiny, run, tmp_path):
    prompts = {"data.eval_path": write_rows(tmp_path / "prompts.jsonl", [chat("new?")])}
    packs = re.compile(r"^packs: \d+", re.M)
    began = packs.search((run / "train.log").read_text())[0]
    for changes in (prompts | {"train.steps": 11}, {"train.steps": 12, "data.eval_path": "null"}):
        assert packs.search(train(tiny, run, TEN | changes).stdout)[0] == began

    assert packs.search(train(tiny, tmp_path / "all", prompts).stdout)[0] != began
    assert "none is held out" in refusal("train", "--out", tmp_path / "all", "data.eval_path=null")


def test_a_broken_export_is_rebuilt_and_export_names_the_way_round_it(run, finished, tmp_path):
    (run / "export" / "model.safetensors").write_bytes(b"cut")
    assert "--step" in refusal("export", run, tmp_path / "x")
    assert invoke("export", run, tmp_path / "x", "--step", 10).exit_code == 0
    assert "rebuilt from a checkpoint" in invoke("train", "--out", run).stdout
    assert_equal(read_export(run / "export").weights, read_export(finished / "export").weights)


def test_a_run_inside_the_data_folder_is_not_data(tiny, tmp_path):
    shutil.copy(tiny / "chats.jsonl", tmp_path)
    changes = {"data.path": tmp_path, "data.feature_cache": "null"}
    train(tiny, tmp_path / "run", changes)
    assert "resuming at step 4" in train(tiny, tmp_path / "run", changes).stdout
    stored = yaml.safe_load((tmp_path / "run" / "config.yaml").read_text())
    assert stored["data"]["feature_cache"] is False


def test_a_jump_of_the_learning_rate_is_announced_with_both_rates(tiny, run):
    output = train(tiny, run, TEN | {"train.steps": 20}).stdout
    rates = dict(metrics(run, "lr"))
    assert f"the learning rate jumps from {rates[10]:.2e} to {rates[11]:.2e}" in output
    assert "jumps" not in train(tiny, run, TEN | {"train.steps": 20}).stdout


def test_a_warm_start_that_does_harm_says_so(tiny, own, tmp_path):
    train(tiny, tmp_path / "good", own | {"train.steps": 40, "train.follow_budget": False})
    harmful = {"drafter.init_from": tmp_path / "good", "data.path": tiny / "chats.jsonl"}
    output = train(tiny, tmp_path / "bad", own | harmful | {"train.steps": 20}).stdout
    (_, first), *_, (_, last) = metrics(tmp_path / "bad", "eval_sampled_accept_length")
    assert last < first and "the export is the starting drafter" in output
    assert f"did not help: the acceptance length went from {first:.3f} to {last:.3f}" in output


def test_an_export_implies_its_target_and_its_card_names_no_local_path(tiny, run, tmp_path):
    assert invoke("export", run, tmp_path / "x").exit_code == 0
    result = invoke("eval", tmp_path / "x", "--data", tiny / "chats.jsonl", "--prompts", 1)
    assert result.exit_code == 0, result.output
    assert str(tiny.parent) not in (tmp_path / "x" / "README.md").read_text()
    assert invoke("export", run, tmp_path / "x", "--target", "someone/model").exit_code == 0
    assert "\nbase_model: someone/model\n" in (tmp_path / "x" / "README.md").read_text()
