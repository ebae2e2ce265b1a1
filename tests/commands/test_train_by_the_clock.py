"""Runs with a time limit. Time here is a count that steps advance, so nothing is really timed."""

import concurrent.futures
import contextlib
import json
import re
import types

import pytest
import yaml

from dflash_jax import api
from dflash_jax.decoding.steps import Steps
from dflash_jax.formats.checkpoints import saved_steps
from dflash_jax.run.clock import Clock
from dflash_jax.run.loop.batches import Batches
from dflash_jax.run.loop.programs import Step
from tests.command_line import arguments, invoke, metrics, refusal, saved, train
from tests.mock_server import written
from tests.numeric import assert_equal
from tests.tiny_models import chat, write_rows

TIMED = {"train.steps": None, "train.minutes": 1, "optim.name": "muon", "optim.lr": 0.01}
TIMED |= {"data.feature_cache": False, "data.eval_tokens": 8}
UNAIDED = TIMED | {"data.path": None, "generate.max_new_tokens": 20, "train.writing_share": 0.3}


class Killed(BaseException):
    pass


class Time:
    """A decoding step takes 0.2 s, and a training step `step_seconds(now)`."""

    def __init__(self):
        self.now, self.kill_at, self.step_seconds = 0.0, None, lambda now: 1.0
        self.each_second = None

    def advance(self, seconds):
        before, self.now = self.now, self.now + seconds
        if self.each_second and int(self.now) > int(before):
            self.each_second()
        if self.kill_at and self.now > self.kill_at:
            self.kill_at = None
            raise Killed

    @contextlib.contextmanager
    def ticking(self, each_second):
        """In place of the clock's thread, whose seconds are real ones."""
        self.each_second = each_second
        try:
            yield
        finally:
            self.each_second = None


def order_and_wait(batches, order=Batches._order):
    """Two threads that advanced the count would leave to chance which phase their time is in."""
    order(batches)
    concurrent.futures.wait(batches._queue)


@pytest.fixture
def time(monkeypatch):
    time, step, decode = Time(), Step.__call__, Steps.decode
    monkeypatch.setattr(api, "time", types.SimpleNamespace(monotonic=lambda: time.now))
    monkeypatch.setattr(Clock, "ticking", time.ticking)
    monkeypatch.setattr(Batches, "_order", order_and_wait)
    monkeypatch.setattr("dflash_jax.planning.job._EXITING", 0.0)  # which takes no time here
    monkeypatch.setattr(
        Step,
        "__call__",
        lambda *given: (time.advance(time.step_seconds(time.now)), step(*given))[1],
    )
    monkeypatch.setattr(Steps, "decode", lambda *given: (decode(*given), time.advance(0.2)))
    return time


def stored(out):
    return yaml.safe_load((out / "config.yaml").read_text())


def stored_seconds(out):
    return json.loads((out / "clock.json").read_text())["spent"]


def test_without_data_it_writes_then_trains_and_ends_on_time(tiny, talker, tmp_path, time):
    output = train(tiny, tmp_path, UNAIDED | {"target.model": talker}).stdout
    chats, rates = written(tmp_path / "model-written.jsonl"), metrics(tmp_path, "lr")
    assert 54 <= time.now <= 60 and rates[-1][1] < 0.1 * max(rate for _, rate in rates)
    assert len(chats) == stored(tmp_path)["generate"]["rows"] > 3
    assert len(metrics(tmp_path, "eval_accept_length")) == 11
    assert "[0:00:00, 0:01:00 left] writing chats" in output

    page = (tmp_path / "report.html").read_text()
    phases = {name: float(s) for name, s in re.findall(r"<td>([\w -]+)</td><td>([\d.]+) s", page)}
    assert sum(phases.values()) == pytest.approx(time.now, abs=0.3)
    assert phases["writing chats"] == pytest.approx(0.3 * 60, abs=0.5)
    assert phases["training"] == pytest.approx(stored(tmp_path)["train"]["steps"])
    assert "--- document 1" in invoke("prepare", "--out", tmp_path, "--show", 1).stdout

    greedy = write_rows(tmp_path / "g.jsonl", [x for x in chats if x["category"] != "documents"])
    again = {"target.model": talker, "data.path": greedy, "train.steps": 0}
    assert "data: 100% of" in train(tiny, tmp_path / "again", again).stdout


def test_killed_in_either_phase_it_resumes_as_the_same_run(tiny, talker, tmp_path, time):
    out, changes = tmp_path / "run", UNAIDED | {"target.model": talker}
    time.kill_at = 16
    with pytest.raises(Killed):
        train(tiny, out, changes)
    early = written(out / "model-written.jsonl")
    assert stored_seconds(out)["writing chats"] == pytest.approx(time.now, abs=1)
    time.now, time.kill_at = 0.0, 25
    with pytest.raises(Killed):
        invoke("train", "--out", out)
    chats, steps = written(out / "model-written.jsonl"), stored(out)["train"]["steps"]
    assert early and all(row in chats for row in early) and 0 < metrics(out)[-1][0] < steps
    assert stored_seconds(out)["writing chats"] == pytest.approx(0.3 * 60, abs=0.5)

    time.step_seconds = lambda now: 3.0  # on a slower machine, too
    assert "resuming at step" in train(tiny, out, changes).stdout
    assert written(out / "model-written.jsonl") == chats and metrics(out)[-1][0] == steps
    plain = {"train.minutes": None, "train.steps": steps, "data.path": out / "model-written.jsonl"}
    train(tiny, tmp_path / "plain", changes | plain)
    assert_equal(saved(out, steps), saved(tmp_path / "plain", steps))


def test_a_timed_step_has_its_share_of_refreshers(tiny, tmp_path, time, catches_on):
    time.step_seconds = lambda now: 0.3
    windowed = TIMED | {"train.drills": True, "data.reuse_window": 8}
    assert " steps of 350 ms " in train(tiny, tmp_path, windowed).stdout
    assert 54 <= time.now <= 60


def test_a_change_of_pace_stretches_the_schedule_without_a_jump(tiny, tmp_path, time):
    time.step_seconds = lambda now: 1.0 if now < 20 else 3.0
    assert "the pace has changed" in train(tiny, tmp_path, TIMED).stdout
    rates = [rate for _, rate in metrics(tmp_path, "lr")]
    falling = rates[rates.index(max(rates)) + 1 :]
    assert 54 <= time.now <= 66 and falling == sorted(set(falling), reverse=True)
    assert rates[-1] < 0.15 * max(rates) and len(rates) == stored(tmp_path)["train"]["steps"]
    assert len(metrics(tmp_path, "eval_accept_length")) >= 10


def test_steps_beside_minutes_are_the_most_and_more_minutes_go_on(tiny, tmp_path, time):
    train(tiny, tmp_path, TIMED | {"train.steps": 12})
    assert metrics(tmp_path)[-1][0] == 12 and time.now < 25
    assert "learning rate jumps" in invoke("train", "--out", tmp_path, "--minutes", 0.5).stdout
    assert 18 <= metrics(tmp_path)[-1][0] <= 30


def test_too_short_a_time_is_refused_before_anything_is_written(tiny, tmp_path, time):
    words = arguments(tiny, tmp_path / "run", UNAIDED | {"train.minutes": 0.1})
    assert "Give at least --minutes 1." in refusal("train", *words)
    assert not (tmp_path / "run").exists()


def test_prompts_are_answered_first_and_other_prompts_are_refused(tiny, talker, tmp_path):
    data = write_rows(tmp_path / "prompts.jsonl", [{"prompt": f"{n}?"} for n in range(12)])
    changes = {"target.model": talker, "data.path": data, "generate.max_new_tokens": 9}
    assert "data: 100% of" in train(tiny, out := tmp_path / "run", changes).stdout
    assert len(written(out / "model-written.jsonl")) == 12
    assert "answers:" not in invoke("train", "--out", out, "train.steps=5").stdout
    assert metrics(out)[-1][0] == 5 and stored(out)["data"]["answers"] == "target"
    write_rows(data, [{"prompt": "other"}] * 12)
    assert "answers to other prompts" in refusal("train", "--out", out)


@pytest.mark.parametrize(
    ("prompts", "limit", "is_used_up"),
    [
        (400, {}, False),
        (400, {"data.max_rows": 12}, True),
        (12, {}, True),
        (0, {}, False),
        (0, {"generate.rows": 8}, True),
    ],
)
def test_the_forecast_knows_whether_more_time_would_write_more(
    tiny, talker, tmp_path, time, prompts, limit, is_used_up
):
    data = write_rows(tmp_path / "in.jsonl", [{"prompt": f"{n}?"} for n in range(prompts)])
    changes = UNAIDED | {"target.model": talker, "data.path": data if prompts else None}
    output = train(tiny, tmp_path / "run", changes | limit | {"generate.concurrency": 8}).stdout
    assert f"A new run{' on the same data' * is_used_up} would" in output


def test_answers_are_replaced_only_when_asked(tiny, talker, tmp_path, time):
    data = write_rows(tmp_path / "in.jsonl", [chat(f"{n}?", "old") for n in range(400)])
    changes = UNAIDED | {"target.model": talker, "data.path": data, "data.answers": "target"}
    train(tiny, out := tmp_path / "run", changes | {"generate.concurrency": 8})
    rows = written(out / "model-written.jsonl")
    assert 20 < len(rows) < 100 < rows[-1]["source_row"] and 54 <= time.now <= 60
    assert all(row["messages"][1]["content"] != "old" for row in rows)


@pytest.mark.parametrize(
    ("text", "advice"),
    [
        ("", "Delete the file"),
        ('{"format_version": 3}', "Upgrade"),
        ('{"format_version": 2, "schedule_knots": 3}', "schedule_knots is damaged"),
    ],
)
def test_a_damaged_clock_file_gets_one_line(tiny, tmp_path, text, advice):
    (tmp_path / ".dflash_jax.lock").touch()
    (tmp_path / "clock.json").write_text(text)
    assert advice in refusal("train", *arguments(tiny, tmp_path))


def test_the_minutes_start_once_the_target_is_on_disk(tiny, tmp_path, time, monkeypatch):
    monkeypatch.setattr("dflash_jax.run.stages.target.download", lambda *_: time.advance(500))
    train(tiny, tmp_path, TIMED)
    assert 554 <= time.now <= 560 and metrics(tmp_path)[-1][0] > 40


def test_a_start_that_leaves_no_time_to_learn_is_no_finished_run(tiny, tmp_path, time):
    time.step_seconds = lambda now: 5.0
    result = invoke("train", *arguments(tiny, tmp_path, TIMED))
    assert result.exit_code == 1 and "Give at least --minutes" in result.stderr
    assert not (tmp_path / "export").exists()


def test_minutes_are_a_total_and_more_of_them_write_more(tiny, talker, tmp_path, time):
    time.kill_at = 45
    with pytest.raises(Killed):
        train(tiny, tmp_path, UNAIDED | {"target.model": talker})
    before, [*_, step] = (
        written(tmp_path / "model-written.jsonl"),
        saved_steps(tmp_path / "checkpoints"),
    )
    assert "The minutes are a total" in refusal("train", "--out", tmp_path, "--minutes", 0.3)
    time.kill_at = time.now + 5  # as it writes more
    for _ in range(2):
        with contextlib.suppress(Killed):
            output = invoke("train", "--out", tmp_path, "--minutes", 1.8).stdout
    after = written(tmp_path / "model-written.jsonl")
    assert all(row in after for row in before) and f"data: {len(after)} of" in output
    assert stored(tmp_path)["generate"]["rows"] == len(after) > 1.3 * len(before)
    assert (
        f"resuming at step {step}" in output and invoke("train", "--out", tmp_path).exit_code == 0
    )
