import functools
import json
import os
import shutil
import signal

import pytest
from wandb.proto import wandb_internal_pb2

from dflash_jax.formats import checkpoints
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.loop.trainer import Trainer
from dflash_jax.run.stages import conclusion
from tests import command_line, tiny_models
from tests.command_line import arguments, metrics, refusal, saved, snapshot, train
from tests.forked import Forked, limit_files_to
from tests.numeric import assert_equal

TEN = {"train.steps": 10, "train.save_every": 5, "optim.lr": "1e-2"}  # an epoch is about 2 steps


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("whole")
    train(tiny, out, TEN)
    return out


@pytest.fixture
def copy(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "copy")


def at_step(monkeypatch, number, action):
    launch = Trainer._launch

    def launching(self, step):
        launch(self, step)
        if step + 1 == number:
            action(self)

    monkeypatch.setattr(Trainer, "_launch", launching)


def interrupt(trainer, number):
    os.kill(os.getpid(), number)
    assert trainer._session.stop.wait(20)


def crash(*_):
    raise RuntimeError("the power is gone")


@pytest.mark.parametrize(("number", "step"), [(signal.SIGTERM, 3), (signal.SIGINT, 4)])
def test_a_signal_saves_and_the_rest_is_exact(tiny, tmp_path, monkeypatch, whole, number, step):
    monkeypatch.chdir(tmp_path)
    with monkeypatch.context() as patch:
        at_step(patch, step, lambda trainer: interrupt(trainer, number))
        assert (
            command_line.invoke("train", *arguments(tiny, "relative", TEN)).exit_code
            == 128 + number
        )
    assert checkpoints.saved_steps(tmp_path / "relative" / "checkpoints") == [step]
    moved = (tmp_path / "relative").rename(tmp_path / "moved")
    assert command_line.invoke("train", "--out", moved).exit_code == 0
    assert_equal(saved(moved, 10), saved(whole, 10))
    for key in ("loss", "lr", "eval_accept_length"):
        assert metrics(moved, key) == metrics(whole, key)


def test_a_signal_ends_the_last_measurement_and_the_same_command_makes_it(
    tiny, tmp_path, monkeypatch, whole
):
    def estimate(run):
        notes = json.loads((run / "export" / "config.json").read_text())["dflash_jax"]
        return notes.get("gain")

    def interrupted(*arguments, usual=conclusion._estimate_gains):
        os.kill(os.getpid(), signal.SIGTERM)
        assert arguments[-1].stop.wait(20)
        return usual(*arguments)

    with monkeypatch.context() as patch:
        patch.setattr(conclusion, "_estimate_gains", interrupted)
        stopped = command_line.invoke("train", *arguments(tiny, tmp_path, TEN))
    assert stopped.exit_code == 128 + signal.SIGTERM and estimate(tmp_path) is None
    assert_equal(saved(tmp_path, 10), saved(whole, 10))
    train(tiny, tmp_path, TEN)
    assert estimate(tmp_path) == estimate(whole) is not None


def wandb_history(path):
    """The rows of an offline run: a 7-byte header, then records in blocks of 32 KiB."""
    data, at, payload = path.read_bytes(), 7, b""
    while at + 7 <= len(data):
        at += -at % 32768 if -at % 32768 < 7 else 0
        size, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        payload, at = payload + data[at + 7 : at + 7 + size], at + 7 + size
        if kind in (1, 4):
            record, payload = wandb_internal_pb2.Record.FromString(payload), b""
            if record.HasField("history"):
                yield {
                    i.key or i.nested_key[0]: json.loads(i.value_json) for i in record.history.item
                }


def test_logged_to_7_and_resumed_from_5_no_step_is_lost_or_doubled(
    tiny, tmp_path, monkeypatch, whole
):
    changes = TEN | {"wandb.mode": "offline", "wandb.run_name": "mine"}
    with monkeypatch.context() as patch, pytest.raises(RuntimeError):
        at_step(patch, 8, crash)
        train(tiny, tmp_path, changes)
    assert "RuntimeError: the power is gone" in (tmp_path / "train.log").read_text()
    assert metrics(tmp_path)[-1][0] >= 7
    with (tmp_path / "metrics.jsonl").open("a") as file:
        file.write('{"step": 8, "lo')
    train(tiny, tmp_path, changes)
    assert metrics(tmp_path) == metrics(whole)

    # By folder: a second part of the same second has the first one's name, and "-1" behind it.
    parts = sorted(tmp_path.glob("wandb/offline-run-*/*.wandb"), key=lambda part: part.parent.name)
    assert len({part.name for part in parts}) == 1  # named after the run's id
    rows = [row for part in parts for row in wandb_history(part)]
    assert [(row["_step"], row["loss"]) for row in rows if "loss" in row] == metrics(whole)


def test_a_failing_wandb_does_not_stop_training(tiny, tmp_path, monkeypatch):
    monkeypatch.setattr("wandb.init", lambda **_: crash())
    assert "wandb failed" in train(tiny, tmp_path, {"wandb.project": "p"}).stdout
    assert len(metrics(tmp_path)) == 4


def test_a_finished_run_is_left_alone_or_extended_on_moved_data(tiny, copy, whole, tmp_path):
    train(tiny, copy, TEN)
    assert metrics(copy) == metrics(whole)
    moved = shutil.copy(tiny / "chats.jsonl", tmp_path / "renamed.jsonl")
    train(tiny, copy, TEN | {"train.steps": 12, "optim.lr": "1e-3", "data.path": moved})
    assert [step for step, _ in metrics(copy)] == list(range(1, 13))


def test_another_shape_data_or_target_is_refused_by_name(tiny, copy, tmp_path):
    before = snapshot(copy)
    changes = {
        "drafter.block_size": 8,
        "train.seed": 1,
        "train.steps": 7,
        "data.path": tiny_models.write_chats(tmp_path / "other.jsonl", 60, seed=1),
        "target.model": tiny_models.save_target(tmp_path / "other", seed=1),
        "optim.lrr": 1,
    }
    for key, value in changes.items():
        assert key in refusal("train", *arguments(tiny, copy, TEN | {key: value}))
    assert snapshot(copy) == before


def test_a_run_from_gpus_resumes_without_them(tiny, copy):
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("gpus: null", "gpus: [3]"))
    assert "Cannot use GPUs" in refusal("train", "--out", copy)
    unset = "target.gpus=null", "train.gpus=null", "drafter.block_size=null"
    assert command_line.invoke("train", "--out", copy, *unset).exit_code == 0


def test_two_runs_cannot_share_a_folder(tiny, copy):
    with RunFolder(str(copy)).locked():
        assert "Another run is using" in refusal("train", *arguments(tiny, copy, TEN))


def test_a_later_format_is_refused(tiny, copy):
    config = copy / "config.yaml"
    config.write_text(config.read_text().replace("format_version: 2", "format_version: 3"))
    assert "Upgrade dflash_jax" in refusal("train", "--out", copy)


def test_an_unreadable_newest_checkpoint_gives_way_to_the_one_before(tiny, copy, whole):
    for path in (copy / "checkpoints" / "10" / "weights").rglob("*"):
        if path.is_file():
            path.write_bytes(b"rot")
    output = train(tiny, copy, TEN).stdout
    assert "Cannot read the checkpoint" in output and "resuming at step 5" in output
    assert_equal(saved(copy, 10), saved(whole, 10))
    assert (copy / "checkpoints" / "10.unreadable").is_dir()


def test_a_failed_write_ends_the_run_and_loses_nothing_older(tiny, tmp_path):
    wide = TEN | {"drafter.intermediate_size": 512}  # one array is past the limit, however packed
    train(tiny, out := tmp_path / "run", wide)
    before = saved(out, 10)
    words = "train", *arguments(tiny, out, wide | {"train.steps": 16})
    limit = functools.partial(limit_files_to, 32 * 1024)
    with Forked(words, tmp_path / "output.txt", prepare=limit) as run:
        assert run.wait() == 1
    *logged, line = run.log.read_text().splitlines()
    assert set(logged) <= set((out / "train.log").read_text().splitlines())  # so no traceback
    assert line.startswith("error: Cannot write the checkpoint")
    assert "checkpoints/15: File too large" in line and line in (out / "train.log").read_text()
    assert sorted(path.name for path in (out / "checkpoints").iterdir()) == ["10", "5"]
    assert_equal(saved(out, 10), before)


def test_a_kill_during_a_save_leaves_the_one_before(tiny, tmp_path, whole):
    changes = TEN | {"train.save_every": 1}
    with Forked(["train", *arguments(tiny, tmp_path, changes)], tmp_path / "output.txt") as run:
        run.wait_until(lambda: any(tmp_path.glob("checkpoints/.4.partial*")))
    assert checkpoints.saved_steps(tmp_path / "checkpoints")[-1] in (3, 4)
    train(tiny, tmp_path, changes)
    assert_equal(saved(tmp_path, 10), saved(whole, 10))
    assert not list(tmp_path.glob("checkpoints/.*"))
