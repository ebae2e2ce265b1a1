"""The command line. Commands import what they need when they run, so that --help is instant."""

import contextlib
import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Any

import typer

from dflash_jax import console, settings
from dflash_jax.errors import UserError
from dflash_jax.reference import keys_help
from dflash_jax.training.hardware import CARDS

KEYS_HELP = keys_help()


def new_app() -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


def _option(meaning: str, *names: str, **details: Any) -> Any:
    return typer.Option(*names, help=meaning, **details)


app = new_app()

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help=f"A YAML file or a recipe ({', '.join(settings.recipes())}), and settings over it.",
    ),
]
Target = Annotated[str | None, _option("The model to speed up (target.model).", metavar="MODEL")]
Data = Annotated[str | None, _option("The chats (data.path).", metavar="PATH")]
Out = Annotated[str | None, _option("The run folder.", metavar="DIR")]
TargetGpus = Annotated[str | None, _option("Sets target.gpus.", metavar="0,1")]
DrafterGpus = Annotated[str | None, _option("Sets train.gpus.", metavar="2,3")]
RunName = Annotated[str | None, _option("Sets wandb.run_name.", metavar="NAME")]
Json = Annotated[bool, _option("Print one JSON object.", "--json")]


@contextlib.contextmanager
def _reporting(logs_to_stderr: bool = False) -> Iterator[None]:
    """Show log lines, and turn what the user can fix into one line and exit status 1."""
    try:
        with console.showing_logs(logs_to_stderr):
            yield
    except (UserError, OSError) as error:
        print(f"error: {console.printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None


def _given(words: list[str] | None, *flags: str | None) -> settings.Settings:
    keys = "target.model", "data.path", "out", "target.gpus", "train.gpus", "wandb.run_name"
    return settings.gather(words or [], dict(zip(keys, flags, strict=True)))


def _numbers(flag: str, text: str, most: int) -> list[int]:
    words = [word.strip() for word in text.split(",")]
    if not all(word.isdecimal() and len(word) < 10 and int(word) <= most for word in words):
        raise UserError(f"{flag} takes whole numbers of up to {most:,}, such as 3,9; not {text!r}.")
    return list(map(int, words))


@app.callback(no_args_is_help=True, epilog=KEYS_HELP)
def _overview() -> None:
    """Train DFlash drafters for speculative decoding."""


@app.command(epilog=KEYS_HELP)
def train(
    words: Words = None,
    target: Target = None,
    data: Data = None,
    out: Out = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    wandb_run_name: RunName = None,
) -> None:
    """Train a drafter for a target model on chats, or resume the run in --out."""
    with _reporting():
        from dflash_jax.training.launch import launch

        status = launch(_given(words, target, data, out, target_gpus, drafter_gpus, wandb_run_name))
    raise typer.Exit(status)


@app.command(epilog=KEYS_HELP)
def prepare(
    words: Words = None,
    target: Target = None,
    data: Data = None,
    out: Out = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    wandb_run_name: RunName = None,
    show: Annotated[
        int, _option("Print N documents, supervised tokens marked.", min=0, metavar="N")
    ] = 0,
    as_json: Json = False,
) -> None:
    """Tokenize the data for a run in --out, or without it just check the data."""
    with _reporting(logs_to_stderr=as_json):
        from dflash_jax.commands.prepare import prepare

        counts = prepare(
            _given(words, target, data, out, target_gpus, drafter_gpus, wandb_run_name), show
        )
    if as_json:
        print(json.dumps(counts))


@app.command(epilog=KEYS_HELP)
def generate(
    words: Words = None,
    target: Target = None,
    data: Data = None,
    out: Annotated[
        str | None, _option("A .jsonl file, or a folder for one.", metavar="PATH")
    ] = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    wandb_run_name: RunName = None,
    server: Annotated[str | None, _option("Sets generate.server.", metavar="URL")] = None,
) -> None:
    """Have the target write the answers to chats or prompts. The same command resumes."""
    with _reporting():
        from dflash_jax.commands.generate import generate

        given = _given(words, target, data, out, target_gpus, drafter_gpus, wandb_run_name)
        generate(settings.build(given | ({"generate.server": server} if server else {})))


@app.command(epilog=KEYS_HELP)
def plan(
    words: Words = None,
    target: Target = None,
    data: Data = None,
    out: Out = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    wandb_run_name: RunName = None,
    gpus: Annotated[
        int | None, _option("GPUs of one host. Default: those found.", min=1, max=256)
    ] = None,
    card: Annotated[str, _option(f"One of {', '.join(CARDS)}.")] = "h100",
    as_json: Json = False,
) -> None:
    """Estimate a run's memory, steps and time, and the best split of GPUs. Loads no weights."""
    with _reporting(logs_to_stderr=True):
        given = _given(words, target, data, out, target_gpus, drafter_gpus, wandb_run_name)
        from dflash_jax.training.forecast import describe, forecast

        result = forecast(settings.build(given), gpus, card.lower())
    print(json.dumps(result) if as_json else describe(result))


@app.command("eval")
def evaluate(
    drafters: Annotated[
        list[str],
        typer.Argument(
            metavar="DRAFTER... [KEY=VALUE]...",
            help="Runs, checkpoints, exports or hub ids; and target.* or data.thinking settings.",
        ),
    ],
    data: Annotated[list[str], _option("Prompts or chats. May be repeated.", metavar="PATH")],
    target: Annotated[str | None, _option("Default: the first run's.", metavar="MODEL")] = None,
    prompts: Annotated[int | None, _option("Use the first N of each.", min=1, metavar="N")] = None,
    max_new_tokens: Annotated[int, _option("Longest answer.", min=2)] = 256,
    temperature: Annotated[float, _option("Of the answers; drafts stay greedy.", min=0)] = 0.0,
    seed: Annotated[int, _option("Of sampled answers.", min=0, max=2**32 - 1)] = 0,
    tree_budget: Annotated[
        list[str] | None, _option("Also trees of N nodes, or `all` for 16 to 1,024.", metavar="N,N")
    ] = None,
    plot: Annotated[Path | None, _option("Write a .png, .svg or .pdf.", metavar="FILE")] = None,
    cache: Annotated[
        Path | None, _option("Keeps the answers. Default: in ~/.cache.", metavar="DIR")
    ] = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    as_json: Json = False,
) -> None:
    """Measure the acceptance length of drafters, on the same answers of their target."""
    with _reporting(logs_to_stderr=True):
        from dflash_jax.commands.request import read_request

        flags = {"target.model": target, "target.gpus": target_gpus, "train.gpus": drafter_gpus}
        sampling = max_new_tokens, temperature, seed
        request = read_request(
            drafters, flags, data, prompts, *sampling, tree_budget or [], cache, plot
        )
        from dflash_jax.commands.evaluate import evaluate
        from dflash_jax.evaluation.summary import describe

        results = evaluate(request)
        about = {"target": request.config.target.model, "temperature": temperature}
    print(
        json.dumps(about | {"results": results})
        if as_json
        else console.printable(describe(results))
    )


@app.command()
def export(
    run: Annotated[
        str, typer.Argument(help="A run, a checkpoint, or a drafter's folder or hub id.")
    ],
    folder: Annotated[str, typer.Argument(metavar="DIR", help="Where to write it.")],
    step: Annotated[
        int | None, _option("This checkpoint of the run. Default: its best drafter.")
    ] = None,
    target: Annotated[str | None, _option("Default: the run's.", metavar="MODEL")] = None,
) -> None:
    """Write a drafter as engines load it, with a model card, and print how to serve it."""
    with _reporting():
        from dflash_jax.commands.export import export

        commands = export(run, folder, step, target)
        console.log.info("wrote %s, and read it back unchanged", folder)
        for engine, command in commands.items():
            console.log.info("\n# %s\n%s", engine, command)


@app.command()
def masks(
    run: Annotated[
        str | None, typer.Argument(help="A run. Default: a layout from the flags.")
    ] = None,
    out: Annotated[Path, _option("The folder for the pictures.", metavar="DIR")] = Path("masks"),
    step: Annotated[int, _option("Of the run.")] = 1,
    pack: Annotated[int, _option("Of that step.")] = 0,
    block: Annotated[int, _option("The block of that pack to zoom in on.", min=0)] = 0,
    attention: Annotated[
        bool, _option("Also the drafter's attention; loads the target.", "--attention")
    ] = False,
    documents: Annotated[str, _option("Without a run: their lengths.", metavar="N,N")] = "14,18",
    anchors: Annotated[str | None, _option("Without a run. Default: drawn.", metavar="N,N")] = None,
    block_size: Annotated[int, _option("Without a run.", min=1, max=256)] = 4,
    window: Annotated[
        int | None, _option("Without a run: draw a sliding layer too.", min=1, max=2**30)
    ] = None,
) -> None:
    """Draw attention masks, and the tiles that the kernels visit."""
    with _reporting():
        from dflash_jax.commands import masks

        if run:
            pictures = masks.of_run(run, step, pack, block, attention)
        elif attention:
            raise UserError("--attention needs a run, for its trained drafter.")
        else:
            at = _numbers("--anchors", anchors, masks.MAX_TOKENS) if anchors else None
            lengths = _numbers("--documents", documents, masks.MAX_TOKENS)
            pictures = masks.by_hand(at, block_size, lengths, window)
        for path in masks.write_pictures(pictures, out):
            console.log.info("wrote %s", path)
