"""Any devices, replicas and processes give the same run."""

import dataclasses
import json
import logging
import time

import jax
import pytest

from dflash_jax.errors import UserError
from dflash_jax.target import extractors
from dflash_jax.training import devices, setup
from dflash_jax.training.cluster import Cluster
from tests.commands import PAPER, arguments, invoke, metrics, saved, train
from tests.numeric import assert_close, assert_equal
from tests.steps import plan_with

SIX = PAPER | {
    "train.steps": 6,
    "train.packs_per_step": 6,
    "train.save_every": 3,
    "optim.lr": "3e-3",
}


def placed(monkeypatch, replicas, count):
    placement = devices.Placement([[]] * replicas, jax.devices()[:count])
    monkeypatch.setattr(setup, "place", lambda *_: placement)


@pytest.fixture(scope="module")
def on_one(tiny, tmp_path_factory):
    out = tmp_path_factory.mktemp("one")
    with pytest.MonkeyPatch.context() as patch:
        placed(patch, 1, 1)
        train(tiny, out, SIX)
    return out


@pytest.mark.parametrize(("replicas", "count"), [(1, 2), (1, 3), (1, 8), (5, 3)])
@pytest.mark.compiles
def test_same_losses_and_one_compilation(
    tiny, tmp_path, monkeypatch, caplog, on_one, replicas, count
):
    placed(monkeypatch, replicas, count)
    used, extract = [], extractors.Packed.__call__

    def unevenly_slow(self, *pack):
        used.append(id(self))
        time.sleep(0.002 * (len(used) % 7))
        return extract(self, *pack)

    monkeypatch.setattr(extractors.Packed, "__call__", unevenly_slow)
    with caplog.at_level(logging.DEBUG, "jax._src.dispatch"):
        output = train(tiny, tmp_path, SIX).stdout
    assert metrics(tmp_path) == [pytest.approx(row, abs=1e-5) for row in metrics(on_one)]
    assert caplog.text.count("Finished XLA compilation of jit(train_step)") == 1
    assert len(set(used[-10:])) == replicas
    assert ("2 packs of each step are empty" in output) == (count == 8)


@pytest.mark.parametrize("count", [1, 3])
def test_a_checkpoint_of_4_devices_restores_on_others(tiny, tmp_path, monkeypatch, on_one, count):
    from dflash_jax.formats.checkpoints import stored_spec
    from dflash_jax.training import sharding, state

    monkeypatch.chdir(tmp_path)
    placed(monkeypatch, 1, 4)
    train(tiny, "here", SIX)
    moved = (tmp_path / "here").rename(tmp_path / "there")
    mesh, spec = sharding.make_mesh(jax.devices()[:count]), stored_spec(moved / "checkpoints")
    restored = state.state_from_host(plan_with(spec=spec), mesh, saved(moved, 3))
    assert_equal(state.state_to_host(restored), saved(moved, 3))

    (moved / "checkpoints" / "6").rename(tmp_path / "gone")
    placed(monkeypatch, 1, count)
    assert "resuming at step 3" in train(tiny, moved, SIX).stdout
    assert_close(metrics(moved), metrics(on_one), 1e-6)


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ((1, None, None), ([0], [0])),
        ((4, None, None), ([0, 1], [2, 3])),
        ((8, None, [5, 6, 7]), ([0, 1, 2, 3, 4], [5, 6, 7])),
        ((2, [0, 1], None), ([0, 1], [0, 1])),
        ((3, [0, 1], [1, 2]), ([0, 1], [1, 2])),
        ((6, None, None, 2), ([0, 1], [2, 3, 4, 5])),
        ((2, None, None, 2), ([0, 1], [0, 1])),
    ],
)
def test_splitting_gpus(given, expected):
    assert devices.split_gpus(*given) == expected


def test_a_large_target_takes_several_gpus():
    assert [devices.gpus_per_replica(size, 80e9) for size in (16e9, 54e9, 141e9)] == [1, 1, 3]
    assert devices.group_replicas([0, 1, 4, 5], 2) == [[0, 1], [4, 5]]
    with pytest.raises(UserError, match="multiple of 2"):
        devices.group_replicas([0, 1, 2], 2)
    with pytest.raises(UserError, match="GPU 8, but only 0 to 7"):
        devices.split_gpus(8, [8], None)
    with pytest.raises(UserError, match="twice"):
        devices.split_gpus(8, None, [1, 1])


@pytest.mark.parametrize(("drafter", "preallocates"), [("5,6,7", "true"), ("4,5", "false")])
def test_memory_is_set_by_role_and_a_jax_without_gpus_stops_the_run(
    tiny, tmp_path, monkeypatch, drafter, preallocates
):
    env, options = {}, {}
    jax.devices()
    monkeypatch.setattr(devices, "os", dataclasses.make_dataclass("os", ["environ"])(env))
    monkeypatch.setattr(devices, "gpu_memories", lambda: [80e9] * 8)
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    monkeypatch.setattr("dflash_jax.target.model.Target.load", None)
    gpus = "--target-gpus", "0,1,2,3,4", "--drafter-gpus", drafter
    result = invoke("train", *arguments(tiny, tmp_path), *gpus)
    assert result.exit_code == 1 and "JAX found only the CPU" in result.stderr
    assert f"jax {jax.__version__}, torch 2." in result.stderr and "cuda13" in result.stderr
    assert options == {"jax_cuda_visible_devices": drafter}
    assert env["XLA_PYTHON_CLIENT_PREALLOCATE"] == preallocates


def test_two_cuda_families_are_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: ["cudnn" in name])
    with pytest.raises(UserError, match="nvidia-cudnn-cu12 and -cu13"):
        devices._check_one_cuda_family()


def test_launchers_are_read_from_the_environment():
    read, host = Cluster.from_environment, {"MASTER_ADDR": "first", "MASTER_PORT": "700"}
    assert read({}) == read({"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}) == Cluster()
    assert read({"WORLD_SIZE": "2", "RANK": "1", **host}) == Cluster(2, 1, "first:701")
    slurm = {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "3"}
    assert read(slurm | host) == Cluster(4, 3, "first:701")
    with pytest.raises(UserError, match="set MASTER_ADDR"):
        read(slurm)
    with pytest.raises(UserError, match="set RANK"):
        read({"WORLD_SIZE": "2", **host})


@pytest.fixture(scope="module")
def qwen3_8b(tmp_path_factory):
    """Its config with no weights."""
    import transformers

    from tests.tiny_models import make_tokenizer

    folder = tmp_path_factory.mktemp("qwen3-8b")
    shape = {"intermediate_size": 12288, "num_hidden_layers": 36, "num_key_value_heads": 8}
    transformers.Qwen3Config(**shape).save_pretrained(folder)
    make_tokenizer().save_pretrained(folder)
    return folder


def plan(tiny, model, *words):
    result = invoke("plan", "--target", model, "--data", tiny / "chats.jsonl", *words)
    assert result.exit_code == 0, result.output
    return result.stdout


def test_plan_finds_the_best_split_from_configs_alone(tiny, qwen3_8b):
    result = json.loads(plan(tiny, qwen3_8b, "--gpus", 8, "--json", "train.steps=100"))
    assert result["drafter"]["weights"] == 1_048_626_432
    assert result["run"]["target_gib"] == pytest.approx(8.19e9 * 2 / 2**30, rel=0.1)
    assert result["run"]["seconds"] == pytest.approx(result["run"]["step_ms"] / 10, abs=1)
    assert result["best"]["tokens_per_s"] == max(s["tokens_per_s"] for s in result["splits"])
    assert "Fastest: --target-gpus 0," in plan(tiny, qwen3_8b, "--gpus", 8)
    assert "Nothing fits" in plan(tiny, qwen3_8b, "train.anchors=16384")


@pytest.mark.parametrize(
    ("words", "measured_gib"),
    [([], 22.8), (["data.pack_tokens=32768"], 25.1), (["train.precision=fp8"], 21.5)],
)
def test_planned_memory_is_what_an_h100_showed(tiny, qwen3_8b, words, measured_gib):
    result = json.loads(plan(tiny, qwen3_8b, "--json", "optim.name=adamw", *words))
    assert result["run"]["step_gib"] == pytest.approx(measured_gib, rel=0.15)


def test_muon_gets_enough_packs_to_pay_for_it(tiny, qwen3_8b):
    def tokens_a_step(*words):
        run = json.loads(plan(tiny, qwen3_8b, "--json", *words))["run"]
        return round(run["tokens_per_s"] * run["step_ms"] / 1e3 / 4096)

    assert [tokens_a_step(), tokens_a_step("--gpus", 8), tokens_a_step("paper")] == [6, 8, 1]
