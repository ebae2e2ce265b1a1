"""Which GPUs each role gets, on a host that is only described."""

import os
import types

import jax
import pytest

from dflash_jax.config.keys import build
from dflash_jax.errors import UserError
from dflash_jax.run import placement
from dflash_jax.runtime import devices
from dflash_jax.runtime.cluster import Cluster
from dflash_jax.target.info import read_target
from tests.command_line import arguments, invoke
from tests.forked import Forked, stop_before_jax_starts


class Gpu:
    platform, device_kind, compute_capability = "gpu", "H100", "9.0"

    def __init__(self, number, pool=0):
        self.local_hardware_id, self.memory_stats = number, lambda: {"pool_bytes": pool}


@pytest.fixture
def eight_gpus(monkeypatch):
    """torch sees eight GPUs. Returns the options that JAX is then given."""
    options = {}
    jax.devices()
    monkeypatch.setattr(placement, "usable_gpus", lambda named: [80e9] * 8)
    monkeypatch.setattr(jax.config, "update", options.__setitem__)
    monkeypatch.setattr("dflash_jax.target.load.Target.load", None)
    return options


@pytest.mark.parametrize(("drafter", "preallocates"), [("5,6,7", "true"), ("4,5", "false")])
def test_memory_is_set_by_role_and_a_jax_without_gpus_stops_the_run(
    tiny, tmp_path, monkeypatch, eight_gpus, drafter, preallocates
):
    env, before = {}, dict(os.environ)
    monkeypatch.setattr(Cluster, "join", lambda *_: env.update(os.environ))
    gpus = "--target-gpus", "0,1,2,3,4", "--drafter-gpus", drafter
    result = invoke("train", *arguments(tiny, tmp_path), *gpus)
    assert result.exit_code == 1 and "JAX found only the CPU" in result.stderr
    assert f"jax {jax.__version__}, torch 2." in result.stderr and "cuda13" in result.stderr
    assert eight_gpus == {"jax_cuda_visible_devices": drafter}
    assert env["XLA_PYTHON_CLIENT_PREALLOCATE"] == preallocates and dict(os.environ) == before


def test_train_takes_the_plans_split_and_share_before_jax_starts(tmp_path):
    import transformers

    import dflash_jax
    from tests.tiny_models import make_tokenizer

    transformers.Qwen3Config(num_hidden_layers=18, intermediate_size=8192).save_pretrained(tmp_path)
    make_tokenizer().save_pretrained(tmp_path)
    settings = {"train.packs_per_step": 5, "data.reuse": 1, "train.follow_budget": False}
    plan = dflash_jax.plan_run(tmp_path, gpus=8, tokens=1e8, settings=settings)
    words = ["train", "--target", tmp_path, "--out", tmp_path / "run", "generate.rows=9"]
    words += [f"{key}={value}" for key, value in settings.items()]
    with Forked(words, tmp_path / "output.txt", prepare=stop_before_jax_starts) as run:
        assert run.wait() == 0
    printed = run.log.read_text().splitlines()[-1]
    gpus, share = plan["best"]["drafter_gpus"], plan["best"]["jax_share"]
    assert printed.split() == [str(gpus), f"{share:.2f}", "{}"] and gpus != 4


def test_a_jax_that_has_started_is_used_or_named_as_the_obstacle(tiny, monkeypatch, eight_gpus):
    info = read_target(str(tiny / "model"), False)
    config = build({"target.gpus": [0], "train.gpus": [2, 3]})
    monkeypatch.setattr(placement, "weight_bytes", lambda *_: 30e9)
    zero = jax.numpy.zeros(1)
    monkeypatch.setattr(jax, "device_put", lambda *_: zero)

    def place(started_on):
        monkeypatch.setattr(jax, "local_devices", lambda backend: started_on)
        return placement.place(config, info, Cluster())

    gpus = [Gpu(number) for number in range(8)]
    assert place(gpus).drafter == gpus[2:4]
    with pytest.raises(UserError, match=r"already started on GPUs \[0, 2\].* Restart Python"):
        place(gpus[:3:2])
    with pytest.raises(UserError, match=r"already taken 56 GiB of GPU 0.*PREALLOCATE=false"):
        place([Gpu(0, pool=60e9), *gpus[1:]])


@pytest.mark.parametrize("trains", [True, False])
def test_a_later_call_keeps_the_gpus_that_jax_has(tiny, monkeypatch, eight_gpus, trains):
    gpus = [Gpu(number) for number in (5, 6, 7)]
    named = types.SimpleNamespace(value="5,6,7")
    monkeypatch.setitem(jax.config._value_holders, "jax_cuda_visible_devices", named)
    monkeypatch.setattr(jax, "local_devices", lambda backend: gpus)
    found = placement.place(
        build({}), read_target(str(tiny / "model"), False), Cluster(), None, trains
    )
    assert found.drafter == gpus and found.replicas == [[0], [1], [2], [3], [4]]


def test_two_cuda_families_are_refused(monkeypatch):
    monkeypatch.setattr("importlib.metadata.distributions", lambda name: ["cudnn" in name])
    with pytest.raises(UserError, match="nvidia-cudnn-cu12 and -cu13"):
        devices.check_one_cuda_family()


def test_the_measured_memory_counts_and_not_that_of_the_name(monkeypatch):
    monkeypatch.setattr(placement, "usable_gpus", lambda named: [16e9])
    monkeypatch.setattr(placement, "gpu_name", lambda: "NVIDIA GeForce RTX 4090 Laptop GPU")
    assert placement.find_machine(build({}), Cluster()).gpu.memory == 16e9
