"""The public functions. Every command is one of them plus printing.

Each checks its arguments before it imports jax or torch, so that a typo is refused at once.
"""

from __future__ import annotations

import numbers
import os
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dflash_jax import frontend
from dflash_jax.config import keys
from dflash_jax.config.keys import Settings
from dflash_jax.config.schema import TargetConfig
from dflash_jax.config.sources import gather
from dflash_jax.config.stored import read_stored
from dflash_jax.data import workers
from dflash_jax.data.records import Records
from dflash_jax.data.sources import Dataset, find_data
from dflash_jax.errors import UserError
from dflash_jax.evaluation.summary import Bench, Evaluation
from dflash_jax.files import cache_home, read_json
from dflash_jax.generation.job import GeneratedChats, generate, output_path
from dflash_jax.logs import duration, log
from dflash_jax.planning.cards import read_card
from dflash_jax.run.cluster import Cluster
from dflash_jax.run.folder import RunFolder, run_around
from dflash_jax.run.request import dataset_of, read_request, require
from dflash_jax.run.result import TrainedRun

if TYPE_CHECKING:
    from dflash_jax.planning.splits import Plan
    from dflash_jax.run.doctor.findings import Checkup
    from dflash_jax.run.export import Export
    from dflash_jax.run.prepare import PreparedData

Name = str | os.PathLike[str]
Data = Name | Sequence[Any] | Any  # the last is a datasets.Dataset

_EVAL_KEYS = (
    "data.thinking",
    "data.template_args",
    "data.columns",
    "train.gpus",
)  # beside those of the target
_BENCH_KEYS = "data.path", "generate.key_variable", "generate.timeout"
# What a drafter implies
_RECORDED = "target.model", "target.chat_template", "data.thinking", "data.template_args"


def train_drafter(
    target: Name | None = None,
    data: Data | None = None,
    out: Name | None = None,
    config: Name | None = None,
    settings: Mapping[str, Any] | None = None,
) -> TrainedRun:
    """Train a drafter, or resume the run in `out`.

    An interrupt saves a checkpoint before it is raised, so the same call goes on from there.

    Args:
        target: the model to speed up: a transformers folder or hub id.
        data: a path, glob or hub id, a list of those, a list of rows or a `datasets.Dataset`.
            Prompts are enough. With `train.minutes` it may be None, and the target writes its own.
        out: the run folder.
        config: a YAML file or a recipe's name. It, or a run in `out`, may supply the other three.
        settings: config keys over it, such as `{"train.steps": 200}`.
    """
    given, rows = _settings_and_rows(target, data, out, config, settings)
    if given.get("out"):
        RunFolder(given["out"]).check_restartable()
    request, cluster = read_request(given, rows, "--minutes"), Cluster.from_environment()
    if config == "adapt" and not request.config.drafter.init_from:
        raise UserError("adapt needs the drafter to start from. Add drafter.init_from=DRAFTER.")
    if minutes := request.config.train.minutes:
        log.info("[0:00:00, %s left] starting", duration(60 * minutes))
    if request.has_much_to_tokenize and cluster.is_leader:
        workers.start_ahead()
    _trim_imports(request.config.target)
    from dflash_jax.run.prepare import encoding_ahead

    with encoding_ahead(request, cluster) as ahead:
        from dflash_jax.run.launch import train

        return train(request, cluster, ahead)


def evaluate_drafter(
    drafter: Name | Sequence[Name],
    data: Data,
    target: Name | None = None,
    max_new_tokens: int = 256,
    *,
    prompts: int | None = None,
    temperature: float = 0.0,
    seed: int = 0,
    tree_budgets: Sequence[int] | str | None = None,
    plot: Name | None = None,
    cache: Name | None = None,
    card: str | None = None,
    context: int = 0,
    settings: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Measure acceptance lengths on the target's own answers. Returns what `eval --json` prints.

    Args:
        drafter: a run, checkpoint, export or hub id, or a list of them to compare.
        data: prompts or chats, as `train_drafter` takes them. Each of several paths is a set.
        target: by default the first that a drafter records.
        max_new_tokens: the longest answer.
        prompts: use only the first so many of each set.
        temperature: of the answers. Drafts stay greedy.
        seed: of sampled answers.
        tree_budgets: also measure draft trees of these many nodes.
        plot: a .png, .svg or .pdf to draw the results in.
        cache: a folder that keeps the answers. By default it is in ~/.cache.
        card: to estimate the speed-up for, as `plan_run` takes it, or "cpu". By default this one.
        context: tokens of other text to put before each prompt.
        settings: `target.*`, `data.thinking`, `data.template_args`, `data.columns`, `train.gpus`.
    """
    names = [_name("drafter", name) for name in _listed(drafter)]
    if not names:
        raise UserError("Name a drafter: a run, a checkpoint, an export or a hub id.")
    config = keys.build(_evaluation_settings(names, target, tree_budgets, settings))
    max_new_tokens = _whole("max_new_tokens", max_new_tokens, least=2)
    prompts = None if prompts is None else _whole("prompts", prompts, least=1)
    context = _whole("context", context)
    seed = _whole("seed", seed, least=0, most=2**32 - 1)
    temperature = _real("temperature", temperature, most=100)
    served_on = None if card is None else read_card(str(card), cpu_too=True)
    picture = None if plot is None else Path(_name("plot", plot))
    if picture and not (
        picture.suffix.lower() in (".png", ".svg", ".pdf") and picture.parent.is_dir()
    ):
        raise UserError(f"The plot {plot} must be a .png, .svg or .pdf in a folder that exists.")
    columns = config.data.columns
    if _names_files(data):
        datasets = [find_data("--data", os.fspath(name), columns=columns) for name in _listed(data)]
    else:
        datasets = [Dataset((Records(data),), columns=columns)]
    _trim_imports(config.target)
    from dflash_jax.run.evaluate import evaluate

    results = evaluate(
        config,
        names,
        datasets,
        prompts=prompts,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        cache=Path(_name("cache", cache)).expanduser() if cache else cache_home() / "answers",
        card=served_on,
        context=context,
    )
    if picture:
        from dflash_jax.plots.acceptance import plot_evaluation

        plot_evaluation(results).savefig(picture)
    return Evaluation(target=config.target.model, temperature=temperature, results=results)


def bench_server(
    server: str,
    data: Data,
    baseline: str | None = None,
    drafter: Name | None = None,
    concurrency: int | Sequence[int] = (1, 8),
    *,
    target: Name | None = None,
    prompts: int = 64,
    max_new_tokens: int = 256,
    temperature: float = 0.0,
    settings: Mapping[str, Any] | None = None,
) -> Bench:
    """Measure a running vLLM, SGLang or llama.cpp server. Returns what `bench --json` prints.

    Args:
        server: its address, such as "http://localhost:8000".
        data: prompts or chats, as `train_drafter` takes them.
        baseline: a server of the same model without the drafter.
        drafter: the one that is served. It is replayed on the same prompts, for comparison.
        concurrency: the numbers of requests at once.
        target: of the drafter. By default the one that it records.
        prompts: use only the first so many.
        max_new_tokens: the longest answer.
        temperature: of the served answers. The replay is greedy.
        settings: those of `evaluate_drafter`, `generate.key_variable` and `generate.timeout`.
    """
    given, rows = _settings_and_rows(target, data, None, None, settings)
    for key in given:
        if not (key.startswith("target.") or key in (*_EVAL_KEYS, *_BENCH_KEYS)):
            raise UserError(f"bench does not use {key}. `dflash-jax bench --help` has its options.")
    sampling = {
        "generate.max_new_tokens": _whole("max_new_tokens", max_new_tokens, least=2),
        "generate.temperature": _real("temperature", temperature, most=100),
    }
    config, count = keys.build(given | sampling), _whole("prompts", prompts, least=1)
    levels = [_whole("concurrency", n, least=1, most=1024) for n in _listed(concurrency)]
    if not (levels and (dataset := dataset_of(config, rows))):
        raise UserError("bench needs --data, and a --concurrency such as 1,8.")
    replayed = None
    if drafter is not None:
        name = _name("drafter", drafter)
        # The template's settings are the drafter's own here, and the given ones at the server.
        own = {key: value for key, value in given.items() if not key.startswith(("data.", "gen"))}
        template = {key: given[key] for key in _RECORDED if key in given}
        recorded = _recorded_settings(name) or template
        replayed = name, keys.build(_evaluation_settings([name], None, None, recorded | own))
    from dflash_jax.run.bench import bench

    urls = _name("server", server), None if baseline is None else _name("baseline", baseline)
    return bench(config, urls, dataset, count, levels, replayed)


def export_drafter(
    drafter: Name,
    folder: Name,
    *,
    step: int | None = None,
    target: Name | None = None,
    trust_remote_code: bool = False,
) -> Export:
    """Write a drafter as engines load it, with a model card, and read it back.

    Args:
        drafter: a run, checkpoint, export or hub id.
        folder: where to write it. Only an earlier export is replaced.
        step: this checkpoint of the run. By default its best drafter.
        target: by default the run's.
        trust_remote_code: the target has code of its own. A run that trusted it implies this.
    """
    name, destination = _name("drafter", drafter), _name("folder", folder)
    step = None if step is None else _whole("step", step)
    model = None if target is None else _name("target", target)
    from dflash_jax.run.export import export

    return export(name, destination, step, model, trust_remote_code)


def generate_chats(
    target: Name | None = None,
    data: Data | None = None,
    out: Name | None = None,
    settings: Mapping[str, Any] | None = None,
    config: Name | None = None,
) -> GeneratedChats:
    """Have the target write the answers to prompts or chats. The same call resumes.

    The arguments are those of `train_drafter`, but `out` is a .jsonl file or a folder for one.
    With `generate.rows` and no data, the target writes the prompts too.
    With `generate.server` among the settings, `target` is the served model's name.
    """
    given, rows = _settings_and_rows(target, data, out, config, settings)
    asked = keys.build(given)
    require(asked, rows, "--rows")
    path, dataset = output_path(asked.out), dataset_of(asked, rows)
    if asked.answering_servers and dataset:  # which needs neither torch nor the target's files
        from dflash_jax.generation.server import Servers

        return generate(asked, dataset, path, Servers(asked))

    _trim_imports(asked.target)
    from dflash_jax.run.writing import write_alone

    return write_alone(asked, dataset, path)


def plan_run(
    target: Name | None = None,
    data: Data | None = None,
    gpus: int | None = None,
    card: str | None = None,
    *,
    tokens: float | None = None,
    hosts: int = 1,
    price: float | None = None,
    out: Name | None = None,
    config: Name | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Plan:
    """Estimate the memory, time and cost of `train_drafter`. Returns what `plan --json` prints.

    It loads no weights and leaves `out` alone. With `tokens` or the setting `train.minutes` in
    place of data, it reads only the target's config.

    Args:
        gpus: of one host. By default those that are found.
        card: their kind, such as "h100", or figures such as "memory=48,tflops=362,bandwidth=864".
            By default the kind that is found, or else an H100.
        tokens: of chats that the target is to write; with `data.answers=keep`, that exist.
        hosts: each with those GPUs.
        price: of one GPU for an hour.
    """
    given, rows = _settings_and_rows(target, data, out, config, settings)
    gpus = None if gpus is None else _whole("gpus", gpus, least=1, most=256)
    hardware = None if card is None else read_card(str(card))
    hosts = _whole("hosts", hosts, least=1, most=4096)
    price = None if price is None else _real("price", price, most=1e9)
    amount = None if tokens is None else round(_real("tokens", tokens, least=1000))
    if amount:
        if data is not None:
            raise UserError("Give --tokens or --data, not both.")
        # It stands in for a recipe's data too. The rows only say that the target writes its own.
        given |= {"data.path": "", "data.weights": None, "generate.rows": 10**9}
    with tempfile.TemporaryDirectory() as empty:
        given["out"] = given.get("out") or empty
        request = read_request(given, rows, "--tokens or --minutes")
        from dflash_jax.run.forecast import Machines, forecast

        exists = bool(amount) and given.get("data.answers") == "keep"
        return forecast(request, Machines(hardware, gpus, hosts, price), amount, exists)


def prepare_data(
    target: Name | None = None,
    data: Data | None = None,
    out: Name | None = None,
    config: Name | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    show: int = 0,
) -> PreparedData:
    """Tokenize the data for a run in `out`, or without `out` just check it.

    The arguments are those of `train_drafter`. The result has the first `show` documents as text.
    """
    given, rows = _settings_and_rows(target, data, out, config, settings)
    show = _whole("show", show, least=0)
    with tempfile.TemporaryDirectory() as scratch:
        request = read_request(given | {"out": given.get("out") or scratch}, rows)
        from dflash_jax.run.prepare import prepare

        return prepare(request, show)


def check_machine(
    target_gpus: Sequence[int] | str | None = None, drafter_gpus: Sequence[int] | str | None = None
) -> Checkup:
    """Try the driver, the kernels and the links between GPUs. Returns what `doctor --json` prints.

    By default it tries every GPU in both roles. Under a launcher, all hosts must call it.
    """
    config = keys.build(keys.check({"target.gpus": target_gpus, "train.gpus": drafter_gpus}))
    from dflash_jax.run.doctor import examine

    return examine(config, Cluster.from_environment())


def _settings_and_rows(
    target: Name | None,
    data: Data | None,
    out: Name | None,
    config: Name | None,
    settings: Mapping[str, Any] | None,
) -> tuple[Settings, Records | None]:
    """The arguments over `settings` over `config`; and the data, if it is not in files."""
    rows = None if data is None or _names_files(data) else Records(data)
    arguments = {
        "target.model": None if target is None else _name("target", target),
        "data.path": None if rows else data,
        "out": None if out is None else _name("out", out),
    }
    given = _flat(settings) | {key: value for key, value in arguments.items() if value is not None}
    return gather(None if config is None else _name("config", config), given), rows


def _evaluation_settings(
    drafters: Sequence[str],
    target: Name | None,
    tree_budgets: Sequence[int] | str | None,
    settings: Mapping[str, Any] | None,
) -> Settings:
    given, _ = _settings_and_rows(target, None, None, None, settings)
    for key in given:
        if not (key.startswith("target.") or key in _EVAL_KEYS):
            raise UserError(f"eval does not use {key}. `dflash-jax eval --help` has its options.")
    if tree_budgets:
        if isinstance(tree_budgets, str):
            tree_budgets = tree_budgets.replace("all", "16,32,64,128,256,512,1024")
        given |= keys.check({"train.tree_budgets": tree_budgets})
    given = next(filter(None, map(_recorded_settings, drafters)), {}) | given
    if not given.get("target.model"):
        raise UserError("Missing --target, which only a run or one of its exports implies.")
    return given


def _recorded_settings(drafter: str) -> Settings:
    """How a drafter's target was prompted, as its run or its own config records it."""
    folder, stored = Path(drafter).expanduser(), {}
    if run := run_around(folder):
        stored = read_stored(run.config)
    elif (folder / "config.json").is_file():
        notes = read_json(folder / "config.json").get("dflash_jax")
        if isinstance(notes, dict) and notes.get("target"):
            recipe = notes.get("recipe")
            stored = (recipe if isinstance(recipe, dict) else {}) | {
                "target.model": notes["target"],
                "target.chat_template": notes.get("chat_template"),
            }
    return keys.check({key: stored[key] for key in _RECORDED if key in stored})


def _flat(settings: Mapping[str, Any] | None) -> Settings:
    if not isinstance(settings, Mapping | None):
        raise UserError('settings takes a dictionary, such as {"train.steps": 200}.')
    return keys.flatten(settings or {})


def _listed(value: Any) -> Sequence[Any]:
    return value if isinstance(value, list | tuple) else [value]


def _names_files(data: Data) -> bool:
    names = _listed(data)
    return bool(names) and all(isinstance(name, str | os.PathLike) for name in names)


def _name(argument: str, value: Any) -> str:
    if not isinstance(value, str | os.PathLike):
        raise UserError(f"{argument} takes a path or a name, not a {type(value).__name__}.")
    return os.fspath(value)


def _real(argument: str, value: Any, least: float = 0, most: float = 1e15) -> float:
    if not (isinstance(value, numbers.Real) and least <= float(value) <= most):
        raise UserError(f"{argument} takes a number from {least:g} to {most:g}, not {value!r}.")
    return float(value)


def _whole(argument: str, value: Any, least: int = 0, most: int = 2**53) -> int:
    if not (isinstance(value, numbers.Integral) and least <= int(value) <= most):
        limit = f"from {least} to {most:,}" if most < 2**53 else f"of at least {least}"
        raise UserError(f"{argument} takes a whole number {limit}, not {value!r}.")
    return int(value)


def _trim_imports(asked: TargetConfig) -> None:
    if not asked.trust_remote_code:  # such code may use any part of transformers
        frontend.current().trim_imports()
