"""What makes a narrow drafter's run start and step sooner changes none of its results."""

import gc
import os
import signal
import subprocess
import sys
import threading

import numpy as np
import pytest

from dflash_jax.kernels import backends
from dflash_jax.run.resolve import is_small
from dflash_jax.run.trainer import Trainer
from dflash_jax.target.isolation import torch_defaults
from dflash_jax.target.load import Target
from tests.commands import arguments, metrics, refusal, train
from tests.numeric import spec_with

IDLE = {"data.template_args": {"unknown": 1}}  # which is warned of


@pytest.mark.parametrize(
    ("shape", "asked", "context", "chosen"),
    [
        ({}, "auto", 300, "triton"),
        ({}, "auto", 2000, "hopper"),
        ({}, "hopper", 300, "hopper"),
        ({"head_dim": 128}, "auto", 300, "hopper"),
        ({"hidden_size": 1024}, "auto", 300, "hopper"),
    ],
)
def test_hopper_is_passed_over_only_for_short_chats_of_a_narrow_drafter(
    shape, asked, context, chosen, monkeypatch
):
    monkeypatch.setattr(backends, "obstacle_to", lambda *_: None)
    monkeypatch.setattr(backends, "load_kernels", str)
    spec, chip = spec_with(**shape), backends.Chip("H100", 9.0)
    small = is_small(spec, context)
    found, passed_over = backends.choose_kernels(asked, chip, spec.head_dim, "bfloat16", small)
    assert found == chosen and bool(passed_over) == (chosen == "triton")


@pytest.mark.parametrize(("frozen", "freezes"), [(0, True), (375, True), (50_000, False)])
def test_modules_are_spared_collections_unless_the_caller_froze_them(monkeypatch, frozen, freezes):
    count = gc.get_freeze_count
    before = count()
    monkeypatch.setattr(gc, "get_freeze_count", lambda: frozen)  # Python 3.12 starts at 375
    with torch_defaults():
        assert (count() > before + 100_000) == freezes
    assert count() <= before


@pytest.mark.parametrize(
    ("words", "seen"), [([], False), (["target.trust_remote_code=true"], True)]
)
def test_the_command_hides_unused_packages_from_transformers_alone(tiny, tmp_path, words, seen):
    (tmp_path / "sklearn.py").touch()
    script = """
import sys, types
def look(*_):
    import sklearn, transformers.utils
    sys.exit(f"seen: {transformers.utils.is_sklearn_available()}")
sys.modules["dflash_jax.run.prepare"] = types.SimpleNamespace(encoding_ahead=look)
from dflash_jax.cli import app
app()
"""
    command = [sys.executable, "-c", script, "train", *arguments(tiny, tmp_path / "run"), *words]
    env = os.environ | {"PYTHONPATH": str(tmp_path)}
    assert (
        f"seen: {seen}" in subprocess.run(command, env=env, capture_output=True, text=True).stderr
    )


def test_a_deeper_queue_of_steps_gives_the_same_run(tiny, tmp_path, monkeypatch):
    def deeper(self, step, launch=Trainer._launch):
        self._most_queued = 4
        self.batches.ready = lambda: True
        launch(self, step)
        depths.append(len(self._in_flight))

    depths, settings = [], {"train.steps": 12, "train.eval_every": 9, "train.save_every": 9}
    train(tiny, tmp_path / "one", settings)
    monkeypatch.setattr(Trainer, "_launch", deeper)
    train(tiny, tmp_path / "four", settings)
    assert depths == [1, 1, 2, 3, 4, 4, 4, 4, 4, 1, 2, 3]
    for key in "loss", "eval_accept_length":
        assert metrics(tmp_path / "four", key) == metrics(tmp_path / "one", key)


def test_rows_are_encoded_ahead_and_a_refusal_still_writes_nothing(tiny, tmp_path, monkeypatch):
    train(tiny, tmp_path / "plain", IDLE)
    monkeypatch.setattr("dflash_jax.run.request.PARALLEL_FROM", 1)
    monkeypatch.setattr("dflash_jax.data.workers.start_ahead", lambda: None)
    monkeypatch.setattr("dflash_jax.data.prepare.encode_rows", None)
    assert train(tiny, tmp_path / "ahead", IDLE).stdout.count("has no effect") == 1
    assert metrics(tmp_path / "ahead") == metrics(tmp_path / "plain")
    refused = arguments(tiny, tmp_path / "refused", {"train.attention": "hopper"})
    assert "hopper" in refusal("train", *refused) and not (tmp_path / "refused").exists()


@pytest.mark.gpu
def test_a_target_that_loads_beside_the_tokenizer_gives_the_same_run(tiny, tmp_path, monkeypatch):
    def watched(*arguments, load=Target.load):
        threads.append(threading.current_thread().name)
        return load(*arguments)

    threads = []
    train(tiny, tmp_path / "after")
    monkeypatch.setattr(Target, "load", watched)
    monkeypatch.setattr("dflash_jax.run.request.PARALLEL_FROM", 1)
    train(tiny, tmp_path / "beside")
    assert threads == ["ahead_0"]
    np.testing.assert_allclose(metrics(tmp_path / "beside"), metrics(tmp_path / "after"), rtol=1e-3)


def test_ctrl_c_while_the_tokenizers_server_imports_prints_nothing():
    script = """
import signal, time
signal.signal(signal.SIGINT, signal.default_int_handler)
from dflash_jax.data import workers
workers.start_ahead()
try:
    time.sleep(1)
    print(flush=True)
    time.sleep(60)
except KeyboardInterrupt:
    pass
"""
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen([sys.executable, "-c", script], start_new_session=True, **pipes) as child:
        child.stdout.readline()
        os.killpg(child.pid, signal.SIGINT)
        assert "Traceback" not in child.communicate(timeout=50)[1] and child.returncode == 0
