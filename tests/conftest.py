"""Tests run on eight virtual CPU devices. With --gpu, the tests marked `gpu` run on a real one."""

import functools
import gc
import importlib.metadata
import os
import re
import sys
import tempfile
import types

import pytest

COMPILES_LONG = "it_learns|test_extractors|two_runs|sound_gpu"


def pytest_addoption(parser):
    parser.addoption("--gpu", action="store_true", help="run the tests that need a GPU, only")


def pytest_configure(config):
    os.environ["HF_HUB_OFFLINE"] = "1"
    os.environ["WANDB_ERROR_REPORTING"] = "false"
    if config.getoption("--gpu"):
        os.environ["XLA_PYTHON_CLIENT_PREALLOCATE"] = "false"
    else:
        os.environ |= {"JAX_PLATFORMS": "cpu", "JAX_NUM_CPU_DEVICES": "1", "OMP_NUM_THREADS": "1"}
        # Tiny programs spend their time in the compiler.
        os.environ["JAX_TRACEBACK_IN_LOCATIONS_LIMIT"] = "0"
        os.environ["XLA_FLAGS"] = (
            "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
            "--xla_cpu_multi_thread_eigen=false"
        )
        if importlib.metadata.version("jaxlib").startswith("0.10."):  # 0.11 has no such flag
            os.environ["XLA_FLAGS"] += " --xla_cpu_use_fusion_emitters=false"
        if not hasattr(config, "workerinput"):  # workers and their processes share its programs
            programs = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
            config.add_cleanup(programs.cleanup)
            os.environ["JAX_COMPILATION_CACHE_DIR"] = programs.name
            os.environ["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0.03"
        import jax

        jax.config.update("jax_num_cpu_devices", 8)  # here, and not in the tests' subprocesses
    gc.set_threshold(50_000)  # or a tenth of the time goes into walking torch's and jax's modules


def pytest_collection_finish():
    gc.freeze()


def pytest_ignore_collect(collection_path, config):
    """A GPU machine need not have the packages that only the CPU's tests import."""
    if config.getoption("--gpu") and collection_path.match("test_*.py"):
        return (
            not re.search(
                r"mark\.gpu|@devices|def test_\w+\([^)]*\bkernels\b", collection_path.read_text()
            )
            or None
        )


def pytest_collection_modifyitems(config, items):
    wanted = [bool(item.get_closest_marker("gpu")) == config.getoption("--gpu") for item in items]
    config.hook.pytest_deselected(items=[i for i, w in zip(items, wanted, strict=True) if not w])
    items[:] = [item for item, keep in zip(items, wanted, strict=True) if keep]
    if workers := config.getoption("--gpu") and int(os.environ.get("PYTEST_XDIST_WORKER_COUNT", 0)):
        # Each worker is given a stretch of the list, which should begin with the longest tests.
        items.sort(key=lambda item: not re.search(COMPILES_LONG, item.nodeid))
        items[:] = [item for worker in range(workers) for item in items[worker::workers]]


@pytest.fixture(
    params=[
        "xla",
        "triton-interpreted",
        pytest.param("triton", marks=pytest.mark.gpu),
        pytest.param("hopper", marks=pytest.mark.gpu),
    ]
)
def kernels(request, monkeypatch):
    import jax

    from dflash_jax.kernels.backends import Chip, load_kernels

    if request.param == "triton-interpreted":
        from tests import interpreter

        monkeypatch.setattr("dflash_jax.kernels.triton_call.launch", interpreter.launch)
        return load_kernels("triton")
    if request.param == "hopper" and Chip.of(jax.devices()[0]).capability != 9:
        pytest.skip("needs a Hopper GPU")
    return load_kernels(request.param)


@functools.cache
def _once(function):
    return functools.lru_cache(maxsize=6)(function)


@pytest.fixture(autouse=True)
def reuse_compiled_programs(request, monkeypatch):
    """Most runs in these tests have the same shapes. The marker `compiles` turns this off."""
    if "tests.command_line" in sys.modules and not request.node.get_closest_marker("compiles"):
        from dflash_jax.run.stages import programs

        for name in ("lower_step", "compile_for", "Evaluator"):
            monkeypatch.setattr(programs, name, _once(getattr(programs, name)))


@pytest.fixture(autouse=True)
def reports_without_curves(monkeypatch):
    """Drawing is an eighth of a tiny run. Runs in wider fixtures and in processes still draw."""
    if "tests.command_line" in sys.modules:
        blank = types.SimpleNamespace(_repr_png_=bytes)
        monkeypatch.setattr("dflash_jax.plots.report.plot_curves", lambda rows: blank)


@pytest.fixture(scope="session", autouse=True)
def drafter_devices():
    """A run takes the first of the CPU's devices, which halves its time, unless a test asks."""
    wanted = types.SimpleNamespace(count=1)
    with pytest.MonkeyPatch.context() as patch:
        if "tests.command_line" in sys.modules:
            from dflash_jax.runtime.devices import Placement

            def place(replicas, drafter):
                on_cpu = drafter[0].platform == "cpu"
                return Placement(replicas, drafter[: wanted.count] if on_cpu else drafter)

            patch.setattr("dflash_jax.run.placement.Placement", place)
        yield wanted


@pytest.fixture
def catches_on(monkeypatch):
    from tests.forked import drill_briefly

    drill_briefly(monkeypatch.setattr)


@pytest.fixture
def on_three_devices(drafter_devices, monkeypatch):
    monkeypatch.setattr(drafter_devices, "count", 3)


@pytest.fixture(scope="session", autouse=True)
def own_cache(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    """A folder with a tiny random Qwen3 in `model` and chats in `chats.jsonl`."""
    from tests import tiny_models

    folder = tmp_path_factory.mktemp("tiny")
    tiny_models.save_target(folder / "model")
    tiny_models.write_chats(folder / "chats.jsonl", 60)
    return folder


@pytest.fixture(scope="session")
def own(tiny):
    """Settings that train on the target's own answers to the prompts that they evaluate on."""
    from tests import tiny_models

    prompts = [f"{tiny_models.HOSTILE[: 8 + n]}?" for n in range(3)]
    return {
        "data.path": tiny_models.write_own_answers(tiny / "own.jsonl", tiny / "model", prompts),
        "data.eval_path": tiny_models.write_rows(
            tiny / "prompts.jsonl", map(tiny_models.chat, prompts)
        ),
        "data.eval_tokens": 16,
        "optim.lr": 0.03,
    }


@pytest.fixture
def server(monkeypatch):
    from dflash_jax.servers import endpoints
    from tests.mock_server import KEY, serving

    monkeypatch.setenv("DFLASH_API_KEY", KEY)
    monkeypatch.setattr(endpoints, "FIRST_WAIT", 0.01)
    with serving() as running:
        yield running


@pytest.fixture(scope="session")
def talker(tiny):
    """The tiny target with a head that says only printable ASCII, which survives being text."""
    import transformers

    from tests.tiny_models import make_tokenizer

    model = transformers.AutoModelForCausalLM.from_pretrained(tiny / "model")
    model.lm_head.weight.data[95:] = model.lm_head.weight.data[:3] = 0
    for part in (model, make_tokenizer()):
        part.save_pretrained(tiny / "talker")
    return tiny / "talker"
