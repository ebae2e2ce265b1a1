"""The commands. Each is a function of `api.py` plus printing."""

import json
from pathlib import Path
from typing import Annotated, Any

import typer

from dflash_jax import api, frontend
from dflash_jax.cli import tables, terminal
from dflash_jax.cli.options import (
    Card,
    Data,
    DrafterGpus,
    Json,
    Minutes,
    Out,
    RunName,
    Servers,
    Target,
    TargetGpus,
    Words,
    config_and_settings,
    flag_settings,
    numbers_in,
    one_or_more,
    option,
    split_words,
)
from dflash_jax.errors import UserError
from dflash_jax.logs import log, printable
from dflash_jax.runtime.cluster import Cluster

KEYS_HELP = tables.keys_help()


def _new_app() -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


app, train_app = _new_app(), _new_app()


@app.callback(no_args_is_help=True, epilog=KEYS_HELP)
def _overview() -> None:
    """Train DFlash drafters for speculative decoding."""


@app.command(epilog=KEYS_HELP)
@train_app.command(epilog=KEYS_HELP)
def train(
    words: Words = None,
    target: Target = None,
    data: Data = None,
    out: Out = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    wandb_run_name: RunName = None,
    minutes: Minutes = None,
    server: Servers = None,
) -> None:
    """Train a drafter for a target model, or resume the run in --out."""
    with terminal.running(), terminal.leaving_promptly(Cluster.from_environment()):
        more = {"train.minutes": minutes, "generate.server": one_or_more(server)}
        more["wandb.run_name"] = wandb_run_name
        config, settings = config_and_settings(
            words, flag_settings(target_gpus, drafter_gpus, more)
        )
        api.train_drafter(target, data, out, config, settings)


@app.command(epilog=KEYS_HELP)
def prepare(
    words: Words = None,
    target: Target = None,
    data: Data = None,
    out: Out = None,
    show: Annotated[
        int, option("Print N documents, supervised tokens marked.", min=0, metavar="N")
    ] = 0,
    as_json: Json = False,
) -> None:
    """Tokenize the data for a run in --out, or without it just check the data."""
    with terminal.running(logs_to_stderr=as_json):
        config, settings = config_and_settings(words, {})
        prepared = api.prepare_data(target, data, out, config, settings, show=show)
        for number, document in enumerate(prepared.documents, 1):
            terminal.show_marked(f"document {number}, {document.tokens} tokens", document.pieces)
    if as_json:
        print(json.dumps(prepared.counts))


@app.command(epilog=KEYS_HELP)
def generate(
    words: Words = None,
    target: Target = None,
    data: Data = None,
    out: Annotated[
        str | None, option("A .jsonl file, or a folder for one.", metavar="PATH")
    ] = None,
    target_gpus: TargetGpus = None,
    rows: Annotated[
        str | None, option("Without --data: write so many prompts too.", metavar="N")
    ] = None,
    server: Servers = None,
) -> None:
    """Have the target write the answers to chats or prompts. The same command resumes."""
    with terminal.running():
        more = {"generate.rows": rows, "generate.server": one_or_more(server)}
        flags = flag_settings(target_gpus, None, more)
        config, settings = config_and_settings(words, flags)
        chats = api.generate_chats(target, data, out, settings, config)
        log.info("Train with --data %s", chats.path)


@app.command(epilog=KEYS_HELP)
def plan(
    words: Words = None,
    target: Target = None,
    data: Data = None,
    out: Out = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    gpus: Annotated[
        int | None, option("GPUs of one host. Default: those found.", min=1, max=256)
    ] = None,
    card: Card = None,
    tokens: Annotated[
        float | None, option("In place of data: the target writes so many.", metavar="500e6")
    ] = None,
    minutes: Minutes = None,
    hosts: Annotated[int, option("Each with those GPUs.", min=1, max=4096)] = 1,
    price: Annotated[float | None, option("Of one GPU for an hour.")] = None,
    concurrency: Annotated[str, option("Requests at once, in serving.", metavar="N,N")] = "1,8,32",
    context: Annotated[
        int | None, option("Tokens of each. Default: as in the data.", min=1, metavar="N")
    ] = None,
    as_json: Json = False,
) -> None:
    """Estimate a run's memory, time and cost, and what a drafter would gain. Loads no weights."""
    with terminal.running(logs_to_stderr=True):
        flags = flag_settings(target_gpus, drafter_gpus, {"train.minutes": minutes})
        config, settings = config_and_settings(words, flags)
        result = api.plan_run(
            target,
            data,
            gpus,
            card,
            tokens=tokens,
            hosts=hosts,
            price=price,
            concurrency=numbers_in("--concurrency", concurrency, 1024),
            context=context,
            out=out,
            config=config,
            settings=settings,
        )
    from dflash_jax.cli.plan import describe_plan  # its types import jax

    print(json.dumps(result) if as_json else describe_plan(result))


@app.command("eval")
def evaluate(
    drafters: Annotated[
        list[str],
        typer.Argument(
            metavar="DRAFTER... [KEY=VALUE]...",
            help="Runs, checkpoints, exports or hub ids; and settings of the target or the data.",
        ),
    ],
    data: Annotated[list[str], option("Prompts or chats. May be repeated.", metavar="PATH")],
    target: Annotated[str | None, option("Default: the drafter's.", metavar="MODEL")] = None,
    prompts: Annotated[
        int | None, option("Use N, from the first N rows.", min=1, metavar="N")
    ] = None,
    max_new_tokens: Annotated[int, option("Longest answer.", min=2)] = 256,
    temperature: Annotated[
        float, option("Of the first set of answers; serving.* gives the second.", min=0)
    ] = 0.0,
    seed: Annotated[int, option("Of sampled answers.", min=0, max=2**32 - 1)] = 0,
    tree_budget: Annotated[
        list[str] | None, option("Also trees of N nodes, or `all` for 16 to 1,024.", metavar="N,N")
    ] = None,
    plot: Annotated[Path | None, option("Write a .png, .svg or .pdf.", metavar="FILE")] = None,
    cache: Annotated[
        Path | None, option("Keeps the answers. Default: in ~/.cache.", metavar="DIR")
    ] = None,
    card: Card = None,
    context: Annotated[
        int, option("Tokens of other text before each prompt.", min=0, metavar="N")
    ] = 0,
    first_turns: Annotated[
        bool, option("Only each conversation's first prompt.", "--first-turns")
    ] = False,
    by: Annotated[str | None, option("Also τ for each of its values.", metavar="COLUMN")] = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    as_json: Json = False,
) -> None:
    """Measure drafters on the same answers of their target, and estimate their speed-up."""
    with terminal.running(logs_to_stderr=True):
        names, settings = split_words(drafters)
        result = api.evaluate_drafter(
            names,
            data,
            target,
            max_new_tokens,
            prompts=prompts,
            temperature=temperature,
            seed=seed,
            tree_budgets=",".join(tree_budget or []),
            plot=plot,
            cache=cache,
            card=card,
            context=context,
            first_turns=first_turns,
            by=by,
            settings=settings | flag_settings(target_gpus, drafter_gpus),
        )
    print(
        json.dumps(result) if as_json else printable(tables.describe_evaluation(result["results"]))
    )


@app.command()
def bench(
    server: Annotated[str, option("A running vLLM, SGLang or llama.cpp.", metavar="URL")],
    data: Annotated[str, option("Prompts or chats.", metavar="PATH")],
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE]...", help="Settings of the target or the data."),
    ] = None,
    baseline: Annotated[str | None, option("The same without a drafter.", metavar="URL")] = None,
    drafter: Annotated[
        str | None, option("The served one, to replay beside it.", "--drafter", metavar="DRAFTER")
    ] = None,
    target: Annotated[str | None, option("Default: the drafter's.", metavar="MODEL")] = None,
    model: Annotated[
        str | None, option("The served model or adapter to ask for.", metavar="NAME")
    ] = None,
    concurrency: Annotated[str, option("Requests at once.", metavar="N,N")] = "1,8",
    prompts: Annotated[int, option("Use N, from the first N rows.", min=1, metavar="N")] = 64,
    max_new_tokens: Annotated[int, option("Longest answer.", min=2)] = 256,
    temperature: Annotated[float, option("Of the served answers.", min=0)] = 0.0,
    min_speedup: Annotated[
        float | None, option("Exit with 1 below this, or without a drafter.", metavar="X")
    ] = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    as_json: Json = False,
) -> None:
    """Measure a running server's speed, speed-up and acceptance length."""
    with terminal.running(logs_to_stderr=True):
        names, settings = split_words(words or [])
        if names:
            raise UserError(f"bench takes no {names[0]!r}. A drafter is given with --drafter.")
        result = api.bench_server(
            server,
            data,
            baseline,
            drafter,
            numbers_in("--concurrency", concurrency, 1024),
            target=target,
            model=model,
            prompts=prompts,
            max_new_tokens=max_new_tokens,
            temperature=temperature,
            min_speedup=min_speedup,
            settings=settings | flag_settings(target_gpus, drafter_gpus),
        )
        print(json.dumps(result) if as_json else printable(tables.describe_bench(result)))
        if shortfalls := result.get("shortfalls"):
            raise UserError(f"--min-speedup is not met: {'; '.join(shortfalls)}.")


@app.command()
def tune(
    words: Annotated[
        list[str],
        typer.Argument(
            metavar="DRAFTER [KEY=VALUE]...",
            help="A run, export or hub id; and settings such as serving.temperature.",
        ),
    ],
    data: Annotated[
        str | None, option("Prompts or chats. Default: the run's held-out ones.", metavar="PATH")
    ] = None,
    vllm: Annotated[
        str, option("Its command, which may go on with `serve` and flags.", metavar="COMMAND")
    ] = "vllm",
    concurrency: Annotated[str, option("Requests at once.", metavar="N,N")] = "1,8,32",
    minutes: Annotated[float, option("The most that it takes.", metavar="N")] = 30,
    target: Annotated[str | None, option("Default: the drafter's.", metavar="MODEL")] = None,
    max_new_tokens: Annotated[int, option("Longest answer.", min=2)] = 256,
    as_json: Json = False,
) -> None:
    """Measure a drafter in your vLLM with a few options, and print the fastest command."""
    with terminal.running(logs_to_stderr=True):
        names, settings = split_words(words)
        if len(names) != 1:
            raise UserError(f"tune takes one drafter, not {len(names)}.")
        levels = numbers_in("--concurrency", concurrency, 1024)
        more: dict[str, Any] = {"target": target, "max_new_tokens": max_new_tokens}
        result = api.tune_serving(names[0], data, vllm, levels, minutes, settings=settings, **more)
    print(json.dumps(result) if as_json else printable(tables.describe_tuning(result)))


@app.command()
def export(
    run: Annotated[
        str, typer.Argument(help="A run, a checkpoint, or a drafter's folder or hub id.")
    ],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where to write it.")],
    step: Annotated[
        int | None, option("This checkpoint of the run. Default: its best drafter.")
    ] = None,
    target: Annotated[str | None, option("Default: the run's.", metavar="MODEL")] = None,
    trust_remote_code: Annotated[
        bool, option("The target has code of its own.", "--trust-remote-code")
    ] = False,
) -> None:
    """Write a drafter as engines load it, with a model card, and print how to serve it."""
    with terminal.running():
        exported = api.export_drafter(
            run, folder, step=step, target=target, trust_remote_code=trust_remote_code
        )
        log.info("wrote %s, and read it back unchanged", folder)
        for engine, command in exported.commands.items():
            log.info("\n# %s\n%s", engine, command)
        log.info("\n# Hugging Face Hub\n%s", exported.upload)


@app.command()
def doctor(
    target_gpus: TargetGpus = None, drafter_gpus: DrafterGpus = None, as_json: Json = False
) -> None:
    """Check the driver, the kernels and the links between GPUs and hosts. Needs no model."""
    with terminal.running(logs_to_stderr=True):
        result = api.check_machine(target_gpus, drafter_gpus)
        text = json.dumps(result) if as_json else printable(tables.describe_checkup(result))
        print(text, flush=True)
        if failed := [check["name"] for check in result["checks"] if not check["passed"]]:
            problem = f"These checks failed: {'; '.join(failed)}."
            if result["hung"] or Cluster.from_environment().processes > 1:
                frontend.current().abort(problem)
            raise UserError(problem)


@app.command()
def masks(
    run: Annotated[
        str | None, typer.Argument(help="A run. Default: a layout from the flags.")
    ] = None,
    out: Annotated[Path, option("The folder for the pictures.", metavar="DIR")] = Path("masks"),
    step: Annotated[int, option("Of the run.")] = 1,
    pack: Annotated[int, option("Of that step.")] = 0,
    block: Annotated[int, option("The block of that pack to zoom in on.", min=0)] = 0,
    attention: Annotated[
        bool, option("Also the drafter's attention; loads the target.", "--attention")
    ] = False,
    documents: Annotated[str, option("Without a run: their lengths.", metavar="N,N")] = "14,18",
    anchors: Annotated[str | None, option("Without a run. Default: drawn.", metavar="N,N")] = None,
    block_size: Annotated[int, option("Without a run.", min=1, max=256)] = 4,
    window: Annotated[
        int | None, option("Without a run: draw a sliding layer too.", min=1, max=2**30)
    ] = None,
) -> None:
    """Draw attention masks, and the tiles that the kernels visit."""
    with terminal.running():
        import dflash_jax.cli.masks as masks  # it imports jax

        if run:
            pictures = masks.of_run(run, step, pack, block, attention)
        elif attention:
            raise UserError("--attention needs a run, for its trained drafter.")
        else:
            at = numbers_in("--anchors", anchors, masks.MAX_TOKENS) if anchors else None
            lengths = numbers_in("--documents", documents, masks.MAX_TOKENS)
            pictures = masks.by_hand(at, block_size, lengths, window)
        for path in masks.write_pictures(pictures, out):
            log.info("wrote %s", path)
