"""The Python functions: the command's numbers, in a process that belongs to the caller."""

import json
import logging
import os
import signal
import subprocess
import sys
import threading

import jax
import numpy as np
import pytest
import torch
import transformers

import dflash_jax
from dflash_jax.errors import Stalled
from dflash_jax.run.loop.batches import Batches
from dflash_jax.run.loop.trainer import Trainer
from tests.command_line import SMALL, arguments, invoke, metrics, saved, train
from tests.numeric import assert_equal, weights_of
from tests.tiny_models import chat, write_rows


@pytest.fixture(scope="module")
def by_command(tiny, tmp_path_factory):
    train(tiny, out := tmp_path_factory.mktemp("command"))
    return out


@pytest.fixture
def rows(tiny):
    return [json.loads(line) for line in (tiny / "chats.jsonl").read_text().splitlines()]


def assert_same_run(run, by_command):
    assert_equal(saved(run.path, 4), saved(by_command, 4))
    for key in ("loss", "eval_accept_length"):
        assert metrics(run.path, key) == metrics(by_command, key)


@pytest.mark.parametrize("form", ["path", "list", "dataset"])
def test_any_form_of_data_gives_the_commands_run(tiny, tmp_path, rows, by_command, form, capsys):
    import datasets

    data = {
        "path": tiny / "chats.jsonl",
        "list": rows,
        "dataset": datasets.Dataset.from_list(rows[::-1])
        .select(range(59, -1, -1))
        .with_format("numpy"),
    }[form]
    run = dflash_jax.train_drafter(tiny / "model", data, tmp_path, settings=SMALL)
    assert_same_run(run, by_command)
    assert (run.path, run.export, run.step, run.best_step) == (tmp_path, tmp_path / "export", 4, 4)
    assert run.accept_length == metrics(tmp_path, "eval_accept_length")[-1][1]
    assert_equal(weights_of(dflash_jax.load_drafter(run)), saved(tmp_path, 4)["weights"])
    assert len(run.plot().axes) == 6 and capsys.readouterr().out == ""

    assert dflash_jax.train_drafter(tiny / "model", data, tmp_path, settings=SMALL) == run
    assert "resuming at step 4" in invoke("train", "--out", tmp_path, "train.steps=5").stdout


def process_state():
    return {
        "jax": dict(jax.config.values),
        "torch": (torch.get_default_dtype(), torch.get_float32_matmul_precision()),
        "random": (torch.get_rng_state().tolist(), np.random.get_state()[1].tolist()),
        "attention": torch.backends.cuda.cudnn_sdp_enabled(),
        "signals": [signal.getsignal(number) for number in (signal.SIGINT, signal.SIGTERM)],
        "environment": {k: v for k, v in os.environ.items() if k.startswith(("XLA", "JAX"))},
        "transformers": transformers.logging.get_verbosity(),
        "loggers": [
            (x.level, x.propagate, [*x.handlers])
            for x in map(logging.getLogger, ["dflash_jax", "absl"])
        ],
    }


@pytest.mark.compiles
def test_the_callers_settings_neither_change_the_run_nor_are_changed(
    tiny, tmp_path, by_command, request, monkeypatch
):
    for name, value in {"jax_enable_x64": True, "jax_default_prng_impl": "rbg"}.items():
        request.addfinalizer(lambda n=name, v=jax.config.values[name]: jax.config.update(n, v))
        jax.config.update(name, value)
    request.addfinalizer(lambda: torch.set_default_dtype(torch.float32))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    torch.set_default_dtype(torch.float64)
    torch.set_float32_matmul_precision("medium")
    before = process_state()
    monkeypatch.setattr(signal, "signal", None)
    with torch.autocast("cpu"), torch.inference_mode():
        run = dflash_jax.train_drafter(tiny / "model", tiny / "chats.jsonl", tmp_path, None, SMALL)
    assert process_state() == before
    assert_same_run(run, by_command)


def test_logs_follow_the_callers_level_and_train_log_has_them_all(tiny, tmp_path, rows, caplog):
    for level in (logging.WARNING, logging.INFO):
        with caplog.at_level(level, "dflash_jax"):
            out = tmp_path / str(level)
            dflash_jax.train_drafter(tiny / "model", [{}, *rows], out, settings=SMALL)
        assert "row 1: skipped (unknown_form)" in caplog.text
        assert ("step=4 loss=" in caplog.text) == (level == logging.INFO)
        assert "step=4 loss=" in (out / "train.log").read_text()


def test_the_other_functions_return_what_their_commands_print(tiny, tmp_path, rows, by_command):
    def printed(*words):
        return json.loads(invoke(*words, "--json").stdout)

    model, data = tiny / "model", write_rows(tmp_path / "few.jsonl", rows[:3])
    expected = printed("eval", by_command, "--data", data, "--max-new-tokens", 8)
    assert dflash_jax.evaluate_drafter(by_command, data, max_new_tokens=8) == expected
    [from_rows] = dflash_jax.evaluate_drafter(by_command, rows[:3], model, 8)["results"]
    assert from_rows == expected["results"][0] | {"data": "rows"}

    words = arguments(tiny, None)
    assert dflash_jax.plan_run(model, rows, 8, settings=SMALL) == printed(
        "plan", *words, "--gpus", 8
    )
    assert dflash_jax.prepare_data(model, rows, settings=SMALL).counts == printed("prepare", *words)

    exported = dflash_jax.export_drafter(by_command, tmp_path / "export")
    assert exported.commands["vLLM"] in invoke("export", by_command, exported.path).stdout

    settings = {"generate": {"max_new_tokens": 3}}
    chats = dflash_jax.generate_chats(model, rows[:3], tmp_path / "ours.jsonl", settings)
    invoke("generate", *arguments(tiny, tmp_path, {"data.path": data}), "generate.max_new_tokens=3")
    assert chats.rows == 3 and chats.path.read_text() == (tmp_path / "generated.jsonl").read_text()


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"data": {"train": []}}, "not a dict. Choose a split"),
        ({"data": iter([chat("a", "b")])}, "make a list of its rows"),
        ({"data": []}, "data has no rows"),
        ({"data": [chat("a", "b"), {(1, 2): 3}]}, "Row 2 of data is no JSON"),
        ({"data": None}, "Missing --data"),
        (
            {"target": torch.nn.Linear(1, 1)},
            "target cannot be a Linear: it must be a path or a name",
        ),
        ({"config": {"train.steps": 1}}, "config cannot be a dict: it must be a path"),
        ({"settings": ["train.steps=1"]}, "settings cannot be a list"),
        ({"settings": {"train.steps": -1}}, "train.steps takes a whole number >= 0, not '-1'"),
        ({"settings": {"train": {"stepz": 1}}}, "Did you mean train.steps"),
    ],
    ids=range(10),
)
def test_wrong_arguments_raise_user_error_and_leave_nothing(tiny, tmp_path, changes, message):
    given = {"target": tiny / "model", "data": tiny / "chats.jsonl", "out": tmp_path / "run"}
    with pytest.raises(dflash_jax.UserError, match=message):
        dflash_jax.train_drafter(**given | changes)
    assert not (tmp_path / "run").exists()


def test_wrong_numbers_raise_user_error(tiny, by_command):
    for changes in ({"max_new_tokens": 1}, {"prompts": 0.5}, {"temperature": "hot"}, {"seed": -1}):
        with pytest.raises(dflash_jax.UserError, match=f"{next(iter(changes))} cannot be"):
            dflash_jax.evaluate_drafter(by_command, tiny / "chats.jsonl", **changes)


def test_an_interrupt_saves_and_is_raised(tiny, tmp_path, rows, by_command, monkeypatch):
    launch = Trainer._launch

    def interrupted(self, step):
        launch(self, step)
        if step == 1:
            os.kill(os.getpid(), signal.SIGINT)
            assert self._session.stop.wait(20)

    before = signal.signal(signal.SIGINT, signal.default_int_handler)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Trainer, "_launch", interrupted)
        dflash_jax.train_drafter(tiny / "model", rows, tmp_path, settings=SMALL)
    signal.signal(signal.SIGINT, before)
    assert os.listdir(tmp_path / "checkpoints") == ["2"]
    assert_same_run(dflash_jax.train_drafter(out=tmp_path), by_command)


@pytest.mark.parametrize("first", [{}, {"train.drills": True}, {"train.minutes": 10}])
def test_a_stall_is_raised_and_the_process_lives(tiny, tmp_path, rows, monkeypatch, first):
    """The first steps are the run's own, drills, or those that are timed."""
    released, settings = threading.Event(), SMALL | first | {"train.stall_seconds": 1}
    monkeypatch.setattr(Batches, "_make", lambda *_: released.wait(60))
    with pytest.raises(Stalled, match="no step finished for 1 s"):
        dflash_jax.train_drafter(tiny / "model", rows, tmp_path, None, settings)
    released.set()
    assert "stacks of all threads" in (tmp_path / "train.log").read_text()


UNGUARDED = """
import json, os, sys

import dflash_jax
from dflash_jax.data import workers

print("the script began", flush=True)
workers.PARALLEL_FROM, workers._encode, os.sched_getaffinity = 100, None, lambda _: {0, 1}
print(dflash_jax.prepare_data(*sys.argv[1:]).counts["kept"])
"""


def test_tokenizing_processes_do_not_run_the_callers_script_again(tiny, tmp_path):
    (script := tmp_path / "script.py").write_text(UNGUARDED)
    command = [sys.executable, script, tiny / "model", tiny / "chats.jsonl"]
    assert subprocess.check_output(command, text=True) == "the script began\n60\n"


AFTER_JAX = """
import faulthandler, json, sys

faulthandler.dump_traceback_later(600, exit=True)

import jax.numpy as jnp
import torch

import dflash_jax

assert jnp.ones(3).sum().device.platform == "gpu" and torch.ones(3, device="cuda").sum() == 3
model, data, out, settings = sys.argv[1:]
for name in ("first", "second"):
    run = dflash_jax.train_drafter(model, data, f"{out}/{name}", settings=json.loads(settings))
    dflash_jax.evaluate_drafter(run, data, max_new_tokens=4, prompts=2)
"""


@pytest.mark.gpu
def test_two_runs_on_a_gpu_that_jax_and_torch_already_use(tiny, tmp_path):
    env = os.environ | {"XLA_PYTHON_CLIENT_PREALLOCATE": "true", "XLA_CLIENT_MEM_FRACTION": "0.1"}
    compiled = SMALL | {"target.compile": True}
    words = tiny / "model", tiny / "chats.jsonl", tmp_path, json.dumps(compiled)
    subprocess.run([sys.executable, "-c", AFTER_JAX, *words], env=env, check=True)
    first, second = (dict(metrics(tmp_path / name)) for name in ("first", "second"))
    # The first loss precedes any update, and so the sums that have no fixed order.
    assert first[1] == second[1] and first == pytest.approx(second, rel=1e-2)
    assert "CUDA graph" in (tmp_path / "second" / "train.log").read_text()
