"""Real processes on loopback: a cluster, and the ways in which a run must end."""

import contextlib
import functools
import itertools
import signal
import socket

import pytest

from dflash_jax.run.loop import meter
from dflash_jax.run.loop.programs import Step
from tests import forked
from tests.command_line import PAPER, arguments, metrics, refusal, saved, train
from tests.forked import Forked
from tests.numeric import assert_close

LONG = PAPER | {"train.steps": 100_000, "train.packs_per_step": 4}
UNEVALUATED = {"data.eval_prompts": 0}


@contextlib.contextmanager
def processes(count, words, logs, launcher=("WORLD_SIZE", "RANK"), prepare=None):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port - 1), launcher[0]: str(count)}
    shared["JAX_NUM_CPU_DEVICES"] = "2"
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                Forked(words, logs / f"{n}.txt", shared | {launcher[1]: str(n)}, prepare)
            )
            for n in range(count)
        ]


def training(tiny, out, changes):
    return ["train", *arguments(tiny, out, changes)]


def until_training(cluster, out):
    log = out / "train.log"
    cluster[0].wait_until(lambda: log.exists() and "step=2 " in log.read_text())


def test_two_processes_stop_together_resume_and_equal_one(tiny, tmp_path):
    changes = LONG | {"train.steps": 40, "train.eval_every": 25}
    words = training(tiny, tmp_path / "two", changes)
    with processes(2, words, tmp_path) as cluster:
        until_training(cluster, tmp_path / "two")
        cluster[1].send(signal.SIGTERM)
        assert [process.wait(60) for process in cluster] == [143, 143]
    assert "stopped at step" in (tmp_path / "two" / "train.log").read_text()
    with processes(2, words, tmp_path, ("SLURM_STEP_NUM_TASKS", "SLURM_PROCID")) as cluster:
        assert [process.wait() for process in cluster] == [0, 0]

    train(tiny, tmp_path / "one", changes)
    for key in ("loss", "eval_accept_length"):
        expected = [pytest.approx(row, abs=1e-5) for row in metrics(tmp_path / "one", key)]
        assert metrics(tmp_path / "two", key) == expected
    assert_close(saved(tmp_path / "two", 40), saved(tmp_path / "one", 40), 1e-3)


@pytest.mark.parametrize(
    ("victim", "how"), [(1, "SIGKILL"), (1, "SIGSTOP"), (0, "SIGKILL")], ids=str
)
def test_a_dead_or_frozen_peer_ends_the_run(tiny, tmp_path, victim, how):
    words = training(tiny, tmp_path, LONG | UNEVALUATED)
    with processes(2, words, tmp_path, prepare=forked.suspect_peers_soon) as cluster:
        until_training(cluster, tmp_path)
        cluster[victim].send(getattr(signal, how))
        assert cluster[1 - victim].wait(60) != 0
    log = (tmp_path / "train.log").read_text()
    assert "most recent call first" in log
    assert "process 1 has been silent" in log if how == "SIGSTOP" else "error: " in log


@pytest.mark.parametrize(
    ("hangs", "cause"), [(True, "no step finished for 3 s"), (False, "the target broke")]
)
def test_a_stall_or_an_error_in_a_thread_ends_the_run(tiny, tmp_path, hangs, cause):
    words = training(tiny, tmp_path, UNEVALUATED | {"train.steps": 99, "train.stall_seconds": 3})
    fault = functools.partial(forked.fail_in_batches, 4, hangs)
    with Forked(words, tmp_path / "0.txt", prepare=fault) as process:
        assert process.wait() == 1
    log = (tmp_path / "train.log").read_text()
    assert cause in log and "stacks of all threads" in log and "in _watch" in log


def poisoned(monkeypatch, steps):
    sound, numbers = Step.__call__, itertools.count()

    def call(self, state, batch, rate):
        factor = float("nan") if next(numbers) in steps else 1
        return sound(self, state, batch._replace(features=batch.features * factor), rate)

    monkeypatch.setattr(Step, "__call__", call)


def test_bad_steps_are_counted_and_many_in_a_row_stop_the_run(tiny, tmp_path, monkeypatch):
    poisoned(monkeypatch, {1, *range(3, 99)})
    line = refusal("train", *arguments(tiny, tmp_path, {"train.steps": 50}))
    assert f"not finite for {meter.MAX_BAD_STEPS} steps" in line
    assert metrics(tmp_path, "skipped_steps")[:3] == [(2, 1), (3, 1), (4, 2)]
    assert metrics(tmp_path)[1] == (2, None) and metrics(tmp_path)[2][1] > 0


def test_running_out_of_memory_names_the_settings(tiny, tmp_path, monkeypatch):
    def exhausted(*_):
        raise RuntimeError("RESOURCE_EXHAUSTED: Out of memory while trying to allocate 90GiB.")

    monkeypatch.setattr(Step, "__call__", exhausted)
    assert "Lower train.anchors" in refusal("train", *arguments(tiny, tmp_path))
    assert "90GiB" in (tmp_path / "train.log").read_text()


def test_two_processes_agree_on_what_the_clock_decides(tiny, talker, tmp_path):
    changes = {"target.model": talker, "data.path": None, "generate.rows": 12, "train.minutes": 9}
    changes |= {"generate.max_new_tokens": 9, "train.steps": 20, "train.packs_per_step": 4}
    with processes(2, training(tiny, tmp_path, PAPER | changes), tmp_path) as cluster:
        assert [process.wait(180) for process in cluster] == [0, 0]
    assert (tmp_path / "model-written.jsonl").read_text().count("\n") == 12
    assert [step for step, _ in metrics(tmp_path, "eval_accept_length")] == [*range(0, 21, 2)]


def test_two_processes_drill_as_one_does(tiny, tmp_path, catches_on):
    changes = PAPER | UNEVALUATED | {"train.drills": True, "train.steps": 1}
    words = training(tiny, tmp_path / "two", changes)
    with processes(2, words, tmp_path, prepare=forked.drill_briefly) as cluster:
        assert [process.wait(180) for process in cluster] == [0, 0]
    train(tiny, tmp_path / "one", changes)
    assert_close(*(saved(tmp_path / name, 1)["weights"] for name in ("two", "one")), 1e-3)


def test_sigterm_during_start_up_ends_the_run(tiny, tmp_path):
    words = training(tiny, tmp_path, LONG)
    with processes(2, words, tmp_path, prepare=forked.hang_at_start) as cluster:
        cluster[0].wait_until((tmp_path / "config.yaml").exists)
        cluster[1].send(signal.SIGTERM)
        assert cluster[1].wait(30) != 0 and cluster[0].wait(60) != 0


def test_doctor_checks_the_collectives_across_hosts(tmp_path):
    with processes(2, ["doctor"], tmp_path) as cluster:
        assert [process.wait() for process in cluster] == [0, 0]
    assert all("over 4 devices of 2 hosts" in process.log.read_text() for process in cluster)
