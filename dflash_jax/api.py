"""The public functions. Every command is one of them plus printing.

Each checks its arguments before it imports jax or torch, so that a typo is refused at once.
"""

import os
import tempfile
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from pydantic import Field

from dflash_jax.arguments import (
    AnswerLength,
    Concurrency,
    Count,
    Data,
    Name,
    Numbers,
    Seed,
    Temperature,
    Whole,
    as_list,
    checked,
    evaluation_settings,
    names_files,
    refuse_unused,
    settings_and_rows,
    words_of,
)
from dflash_jax.config import keys
from dflash_jax.data.records import Records
from dflash_jax.data.sources import Dataset, find_data, reading
from dflash_jax.errors import UserError
from dflash_jax.evaluation.summary import Bench, Evaluation, Tuned
from dflash_jax.files import cache_home
from dflash_jax.generation.job import GeneratedChats, answering, finish, output_path
from dflash_jax.logs import duration, log
from dflash_jax.planning.gpus import read_gpu
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.recorded import RECORDED, recorded_settings
from dflash_jax.run.request import dataset_of, read_request, require
from dflash_jax.run.result import TrainedRun
from dflash_jax.runtime.cluster import Cluster

if TYPE_CHECKING:
    from dflash_jax.commands.doctor.findings import Checkup
    from dflash_jax.commands.export import Export
    from dflash_jax.commands.prepare import PreparedData
    from dflash_jax.planning.splits import Plan

_BENCH_KEYS = "data.path", "generate.key_variable", "generate.timeout"


@checked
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
    given, rows = settings_and_rows(target, data, out, config, settings)
    if given.get("out"):
        RunFolder(given["out"]).check_restartable()
    request, cluster = read_request(given, rows, "--minutes"), Cluster.from_environment()
    started = time.monotonic()  # with a hub's dataset on disk
    if minutes := request.config.train.minutes:
        log.info("[0:00:00, %s left] starting", duration(60 * minutes))
    from dflash_jax.commands.train import train

    return train(request, cluster, started, time.monotonic)


@checked
def evaluate_drafter(
    drafter: Name | Sequence[Name],
    data: Data,
    target: Name | None = None,
    max_new_tokens: AnswerLength = 256,
    *,
    prompts: Count | None = None,
    temperature: Temperature = 0.0,
    seed: Seed = 0,
    tree_budgets: Numbers | None = None,
    plot: Name | None = None,
    cache: Name | None = None,
    card: str | None = None,
    context: Whole = 0,
    first_turns: bool = False,
    by: str | None = None,
    settings: Mapping[str, Any] | None = None,
) -> Evaluation:
    """Measure acceptance lengths on the target's own answers. Returns what `eval --json` prints.

    Args:
        drafter: a run, checkpoint, export or hub id, or a list of them to compare.
        data: prompts or chats, as `train_drafter` takes them. Each of several paths is a set.
        target: by default the first that a drafter records.
        max_new_tokens: the longest answer.
        prompts: use so many of each set, from the turns of as many first rows.
        temperature: of the answers that `accept_length` is for. Those of `sampled` follow
            `serving.*`, by default as the drafter records or the target asks.
        seed: of sampled answers.
        tree_budgets: also measure draft trees of these many nodes.
        plot: a .png, .svg or .pdf to draw the results in.
        cache: a folder that keeps the answers. By default it is in ~/.cache.
        card: to estimate the speed-up for, as `plan_run` takes it, or "cpu". By default this one.
        context: tokens of other text to put before each prompt.
        first_turns: use only each conversation's first prompt.
        by: a column, such as "model" or "metadata.tenant". τ is also given for each of its values.
        settings: `target.*`, `serving.*`, `data.thinking`, `data.template_args`, `data.columns`,
            `data.where` and `train.gpus`.
    """
    names = list(map(os.fspath, as_list(drafter)))
    if not names:
        raise UserError("Name a drafter: a run, a checkpoint, an export or a hub id.")
    config = keys.build(evaluation_settings(names, target, tree_budgets, settings))
    served_on = None if card is None else read_gpu(card, cpu_too=True)
    picture = None if plot is None else Path(plot)
    if picture and not (
        picture.suffix.lower() in (".png", ".svg", ".pdf") and picture.parent.is_dir()
    ):
        raise UserError(f"The plot {plot} must be a .png, .svg or .pdf in a folder that exists.")
    options = reading(config.data)
    if names_files(data):
        datasets = [find_data("--data", os.fspath(name), **options) for name in as_list(data)]
    else:
        datasets = [Dataset((Records(data),), **options)]
    from dflash_jax.commands.evaluate import evaluate

    results = evaluate(
        config,
        names,
        datasets,
        prompts=prompts,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=seed,
        cache=Path(cache).expanduser() if cache else cache_home() / "answers",
        gpu=served_on,
        context=context,
        first_turns=first_turns,
        by=by,
    )
    if picture:
        from dflash_jax.plots.acceptance import plot_evaluation

        plot_evaluation(results).savefig(picture)
    return Evaluation(target=config.target.model, temperature=temperature, results=results)


@checked
def bench_server(
    server: str,
    data: Data,
    baseline: str | None = None,
    drafter: Name | None = None,
    concurrency: Concurrency | Sequence[Concurrency] = (1, 8),
    *,
    target: Name | None = None,
    model: str | None = None,
    prompts: Count = 64,
    max_new_tokens: AnswerLength = 256,
    temperature: Temperature = 0.0,
    min_speedup: Annotated[float, Field(gt=0, le=1e6)] | None = None,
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
        model: the served name to ask for. By default the adapter `tuned`, or else the first.
        prompts: use so many, from the turns of as many first rows.
        max_new_tokens: the longest answer.
        temperature: of the served answers and of the replay.
        min_speedup: a gate. The result's `shortfalls` are empty only if the server has a drafter
            and is so much faster than `baseline` at every concurrency.
        settings: those of `evaluate_drafter`, `generate.key_variable` and `generate.timeout`.
    """
    given, rows = settings_and_rows(target, data, None, None, settings)
    refuse_unused("bench", given, _BENCH_KEYS)
    if min_speedup and baseline is None:
        raise UserError(
            "--min-speedup needs --baseline, a server of the model without the drafter."
        )
    temperature = given.get("serving.temperature") or temperature
    given["serving.temperature"] = temperature
    sampling = {
        "generate.max_new_tokens": max_new_tokens,
        "generate.temperature": temperature,
    }
    config, levels = keys.build(given | sampling), as_list(concurrency)
    if not (levels and (dataset := dataset_of(config, rows))):
        raise UserError("bench needs --data, and a --concurrency such as 1,8.")
    replayed = None
    if drafter is not None:
        name = os.fspath(drafter)
        # The template's settings are the drafter's own here, and the given ones at the server.
        own = {key: value for key, value in given.items() if not key.startswith(("data.", "gen"))}
        template = {key: given[key] for key in RECORDED if key in given}
        recorded = recorded_settings(name) or template
        replayed = name, keys.build(evaluation_settings([name], None, None, recorded | own))
    from dflash_jax.commands.bench import bench

    return bench(config, (server, baseline), dataset, prompts, levels, replayed, model, min_speedup)


@checked
def tune_serving(
    drafter: Name,
    data: Data | None = None,
    vllm: Name | Sequence[str] = "vllm",
    concurrency: Concurrency | Sequence[Concurrency] = (1, 8, 32),
    minutes: Annotated[float, Field(gt=0, le=1e6)] = 30,
    *,
    target: Name | None = None,
    max_new_tokens: AnswerLength = 256,
    settings: Mapping[str, Any] | None = None,
) -> Tuned:
    """Find a drafter's fastest options in vLLM, and record them. Returns what `tune --json` prints.

    It starts one server at a time on loopback, and stops each, also after an interrupt.

    Args:
        drafter: a run, export or hub id.
        data: prompts or chats, as `train_drafter` takes them. By default the run's held-out ones.
        vllm: its command. That may go on with `serve` and your flags, with or without the model.
        concurrency: the numbers of requests at once.
        minutes: the most that it takes. With fewer, it tries fewer options.
        target: by default the one that the drafter records.
        max_new_tokens: the longest answer.
        settings: those of `evaluate_drafter`.
    """
    started, name = time.monotonic(), os.fspath(drafter)
    config = keys.build(evaluation_settings([name], target, None, settings, "tune"))
    if config.target.gpus or config.train.gpus:
        raise UserError("vLLM chooses its GPUs. Name them with CUDA_VISIBLE_DEVICES.")
    if not (levels := as_list(concurrency)):
        raise UserError("tune needs a --concurrency such as 1,8,32.")
    given, rows = settings_and_rows(None, data, None, None, {"data": reading(config.data)})
    dataset, words = dataset_of(keys.build(given), rows), words_of(vllm, "--vllm")
    from dflash_jax.commands.tune import Asked, tune

    return tune(config, name, dataset, Asked(words, levels, minutes, max_new_tokens), started)


@checked
def export_drafter(
    drafter: Name,
    folder: Name,
    *,
    step: Whole | None = None,
    target: Name | None = None,
    trust_remote_code: bool = False,
) -> "Export":
    """Write a drafter as engines load it, with a model card, and read it back.

    Args:
        drafter: a run, checkpoint, export or hub id.
        folder: where to write it. Only an earlier export is replaced.
        step: this checkpoint of the run. By default its best drafter.
        target: by default the run's.
        trust_remote_code: the target has code of its own. A run that trusted it implies this.
    """
    model = None if target is None else os.fspath(target)
    from dflash_jax.commands.export import export

    return export(os.fspath(drafter), os.fspath(folder), step, model, trust_remote_code)


@checked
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
    given, rows = settings_and_rows(target, data, out, config, settings)
    asked = keys.build(given)
    require(asked, rows, "--rows")
    path, dataset = output_path(asked.out), dataset_of(asked, rows)
    # This needs neither torch nor the target's files.
    if asked.answering_servers and dataset and not asked.target.chat_template:
        from dflash_jax.generation.server import Servers

        return finish(answering(asked, dataset, path), Servers(asked))

    from dflash_jax.commands.generate import generate_with_target

    return generate_with_target(asked, dataset, path)


@checked
def plan_run(
    target: Name | None = None,
    data: Data | None = None,
    gpus: Annotated[int, Field(ge=1, le=256)] | None = None,
    card: str | None = None,
    *,
    tokens: Annotated[float, Field(ge=1000, le=1e15)] | None = None,
    hosts: Annotated[int, Field(ge=1, le=4096)] = 1,
    price: Annotated[float, Field(ge=0, le=1e9)] | None = None,
    concurrency: Concurrency | Sequence[Concurrency] = (1, 8, 32),
    context: Count | None = None,
    out: Name | None = None,
    config: Name | None = None,
    settings: Mapping[str, Any] | None = None,
) -> "Plan":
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
        concurrency: the numbers of requests at once that serving is estimated for.
        context: the tokens in such a request's cache. By default as in the data.
    """
    given, rows = settings_and_rows(target, data, out, config, settings)
    hardware = None if card is None else read_gpu(card)
    amount = None if tokens is None else round(tokens)
    if amount:
        if data is not None:
            raise UserError("Give --tokens or --data, not both.")
        # It stands in for a recipe's data too. The rows only say that the target writes its own.
        given |= {"data.path": "", "data.weights": None, "generate.rows": 10**9}
    with tempfile.TemporaryDirectory() as empty:
        given["out"] = given.get("out") or empty
        request = read_request(given, rows, "--tokens or --minutes")
        from dflash_jax.commands.plan import Rented, Traffic, plan

        exists = bool(amount) and given.get("data.answers") == "keep"
        traffic = Traffic(sorted(set(as_list(concurrency))), context)
        return plan(request, Rented(hardware, gpus, hosts, price), traffic, amount, exists)


@checked
def prepare_data(
    target: Name | None = None,
    data: Data | None = None,
    out: Name | None = None,
    config: Name | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    show: Whole = 0,
) -> "PreparedData":
    """Tokenize the data for a run in `out`, or without `out` just check it.

    The arguments are those of `train_drafter`. The result has the first `show` documents as text.
    """
    given, rows = settings_and_rows(target, data, out, config, settings)
    with tempfile.TemporaryDirectory() as scratch:
        request = read_request(given | {"out": given.get("out") or scratch}, rows)
        from dflash_jax.commands.prepare import prepare

        return prepare(request, show)


@checked
def check_machine(
    target_gpus: Numbers | None = None, drafter_gpus: Numbers | None = None
) -> "Checkup":
    """Try the driver, the kernels and the links between GPUs. Returns what `doctor --json` prints.

    By default it tries every GPU in both roles. Under a launcher, all hosts must call it.
    """
    config = keys.build(keys.check({"target.gpus": target_gpus, "train.gpus": drafter_gpus}))
    from dflash_jax.commands.doctor import examine

    return examine(config, Cluster.from_environment())
