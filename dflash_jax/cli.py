"""The command line. Commands import what they need when they run, so that --help is instant."""

import contextlib
import json
import sys
from collections.abc import Iterator
from typing import Annotated

import typer

from dflash_jax import console, settings
from dflash_jax.errors import UserError
from dflash_jax.training.hardware import CARDS


def new_app() -> typer.Typer:
    return typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)


app = new_app()

Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="[CONFIG] [KEY=VALUE]...",
        help=f"A YAML file or a recipe ({', '.join(settings.recipes())}), and settings over it.",
    ),
]
Target = Annotated[str | None, typer.Option(metavar="MODEL", help="Sets target.model.")]
Data = Annotated[str | None, typer.Option(metavar="PATH", help="Sets data.path.")]
Out = Annotated[str | None, typer.Option(metavar="DIR", help="The run folder.")]
TargetGpus = Annotated[str | None, typer.Option(metavar="0,1", help="Sets target.gpus.")]
DrafterGpus = Annotated[str | None, typer.Option(metavar="2,3", help="Sets train.gpus.")]
RunName = Annotated[str | None, typer.Option(metavar="NAME", help="Sets wandb.run_name.")]


@contextlib.contextmanager
def _reporting(logs_to_stderr: bool = False) -> Iterator[None]:
    """Show log lines, and turn what the user can fix into one line and exit status 1."""
    try:
        with console.showing_logs(logs_to_stderr):
            yield
    except (UserError, OSError) as error:
        print(f"error: {console.printable(str(error))}", file=sys.stderr)
        raise typer.Exit(1) from None


@app.callback(no_args_is_help=True)
def _overview() -> None:
    """Train DFlash drafters for speculative decoding."""


@app.command()
def train(
    words: Words = None,
    target: Target = None,
    data: Data = None,
    out: Out = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    wandb_run_name: RunName = None,
) -> None:
    """Train a drafter for a target model on a file of chats, or resume the run in --out."""
    with _reporting():
        from dflash_jax.training.launch import launch

        status = launch(_given(words, target, data, out, target_gpus, drafter_gpus, wandb_run_name))
    raise typer.Exit(status)


@app.command()
def plan(
    words: Words = None,
    target: Target = None,
    data: Data = None,
    out: Out = None,
    target_gpus: TargetGpus = None,
    drafter_gpus: DrafterGpus = None,
    wandb_run_name: RunName = None,
    gpus: Annotated[
        int | None, typer.Option(min=1, max=256, help="GPUs of one host. Default: those found.")
    ] = None,
    card: Annotated[str, typer.Option(help=f"One of {', '.join(CARDS)}.")] = "h100",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Estimate a run's memory, steps and time, and the best split of GPUs. Loads no weights."""
    with _reporting(logs_to_stderr=True):
        given = _given(words, target, data, out, target_gpus, drafter_gpus, wandb_run_name)
        from dflash_jax.training.forecast import describe, forecast

        result = forecast(settings.build(given), gpus, card.lower())
    print(json.dumps(result) if as_json else describe(result))


def _given(words: list[str] | None, *flags: str | None) -> settings.Settings:
    keys = "target.model", "data.path", "out", "target.gpus", "train.gpus", "wandb.run_name"
    return settings.gather(words or [], dict(zip(keys, flags, strict=True)))
