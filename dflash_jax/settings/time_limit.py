"""Fitting a run's defaults to a time limit, and refusing one that is too short.

These are estimates. `run/loop/pacing.py` keeps the limit by measuring.
"""

import fnmatch
import itertools
import math
from typing import NamedTuple

import numpy as np

from dflash_jax.config.keys import Settings, build
from dflash_jax.config.schema import Config
from dflash_jax.data.sources import Dataset
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.errors import UserError
from dflash_jax.planning import job
from dflash_jax.planning.images import Images
from dflash_jax.settings.estimator import Estimator, Machine
from dflash_jax.settings.fit import Fit
from dflash_jax.target.info import TargetInfo

CPU_PACK = 512
# A CPU takes minutes for one step of the usual size. Each group applies unless the user has set a
# key that matches one of its patterns.
_ON_A_CPU: list[tuple[tuple[str, ...], Settings]] = [
    (("drafter.*",), {"drafter.layers": 2, "drafter.block_size": 8}),
    (("data.pack_tokens", "data.max_length"), {"data.pack_tokens": CPU_PACK}),
    (("train.anchors",), {"train.anchors": 24}),
    (("optim.name", "optim.lr"), {"optim.name": "adamw"}),
    (("optim.name", "optim.lr", "optim.lr_factor"), {"optim.lr": 1e-3}),
    (("generate.max_new_tokens",), {"generate.max_new_tokens": 128}),
    (("train.writing_share",), {"train.writing_share": 0.55}),  # kept features make epochs cheap
]
_PARSING = 1e4  # rows a second
_EVALUATION_SHARE, _READING_SHARE, _CACHE_SHARE, _IMAGES_SHARE = 0.1, 0.1, 0.35, 0.5  # of the time
_MOST_WRITING = 0.6  # of the time that the fixed costs leave
_BETWEEN_PAUSES = 600  # seconds
LEAST_STEPS, _LEAST_WRITTEN = 30, 3000  # for anything useful; the second in tokens


class Costs(NamedTuple):
    """The seconds that each part of a run takes."""

    fixed: float  # starting and ending
    step: float
    trained_token: float
    read_token: float  # by the target
    written_token: float  # 0 for servers, of whose speed nothing is known
    evaluated_token: float  # over the whole run
    read_images: float  # of a chat
    evaluated_images: float  # of a prompt


def fit_to_clock(
    asked: Settings,
    chosen: Settings,
    info: TargetInfo,
    machine: Machine,
    existing: DrafterSpec | None,
    data: Dataset | None,
    writes: bool,
    images: Images | None = None,
) -> Fit:
    """The settings that suit `train.minutes` on this machine, where the user has set none.

    They replace those that are `chosen` for the target and the budget. `data` is what was given:
    prompts if the target `writes`, and otherwise chats.
    """
    settings = {} if machine.gpu.capability else _for_a_cpu(asked)
    config = build(asked | chosen | settings)
    estimator = Estimator(config, info, machine, existing, images)
    costs, limit = costs_of(estimator), 60 * _minutes(config)
    writing = config.train.writing_share * writes
    _check_enough(config, costs, writing)

    seconds = limit - costs.fixed
    most_writing = max(round(_MOST_WRITING * seconds / limit, 2), 0.01)
    if writing > most_writing and "train.writing_share" not in asked:
        settings["train.writing_share"] = most_writing
    every = 1000 * math.ceil(_BETWEEN_PAUSES / costs.step / 1000)  # the tenths have their own
    settings |= {key: every for key in ("train.eval_every", "train.save_every") if key not in asked}
    evaluated, answer = _EVALUATION_SHARE * seconds / costs.evaluated_token, config.data.eval_tokens
    if "data.eval_tokens" not in asked:
        answer = settings["data.eval_tokens"] = int(np.clip(evaluated / 8, 32, answer))

    written = writing * seconds / costs.written_token if costs.written_token else math.inf
    if (
        writes
        and costs.written_token
        and not (machine.gpu.capability or config.generate.concurrency)
    ):
        settings["generate.concurrency"] = int(np.clip(written / 600, 4, 64))  # so that rows end
    if data and not config.data.max_rows:
        if writes:
            rows = min(written / 32, _READING_SHARE * seconds * _PARSING)
        else:
            row = _tokens_per_row(data, config, info) + estimator.images.tokens
            rows = _usable_tokens(config, costs, seconds) / row
            if costs.read_images:
                rows = min(rows, _IMAGES_SHARE * seconds / costs.read_images)
        if next(itertools.islice(data.rows(), most := max(int(rows), 20), None), None):
            settings["data.max_rows"] = most
    prompts = evaluated / (answer + costs.evaluated_images / costs.evaluated_token)
    return Fit(settings=settings, eval_prompts=max(2, int(prompts)))


def costs_of(estimator: Estimator) -> Costs:
    split, gpu = estimator.chosen_split, estimator.machine.gpu
    run, data = estimator.assumed_run(split)
    found, plan = estimator.by_steps(run, data, split), run.plan
    read = estimator.reading_seconds(plan, bool(found["eager_target"])) / plan.tokens / split.hosts
    written = 0.0 if run.config.answering_servers else 1 / estimator.writing_rate
    one, two = (job.evaluation_seconds(plan, gpu, n, job.EVALUATIONS + 2) for n in (1, 2))
    return Costs(
        fixed=estimator.start_seconds(found, 0) + job.closing_seconds(plan),
        step=found["step_ms"] / 1e3,
        trained_token=1 / max(found["tokens_per_s"], 1),
        read_token=read,
        written_token=written,
        evaluated_token=(two - one + written + 2 * read) * run.replays,
        read_images=estimator.image_seconds.batched / split.replicas,
        evaluated_images=estimator.image_seconds.evaluated * run.replays,
    )


def _minutes(config: Config) -> float:
    return config.train.minutes or math.inf


def _for_a_cpu(asked: Settings) -> Settings:
    settings: Settings = {}
    given = [key for key, value in asked.items() if value is not None]
    for patterns, group in _ON_A_CPU:
        if not any(fnmatch.filter(given, pattern) for pattern in patterns):
            settings |= group
    return settings


def _check_enough(config: Config, costs: Costs, writing: float) -> None:
    needed = LEAST_STEPS * costs.step / ((1 - writing) * (1 - _EVALUATION_SHARE))
    if writing:
        needed = max(needed, _LEAST_WRITTEN * costs.written_token / writing)
    minutes = _minutes(config)
    if (lacking := costs.fixed + needed - 60 * minutes) > 0:
        raise UserError(
            f"--minutes {minutes:g} is too short for this target on this hardware: starting and "
            f"ending take about {costs.fixed:.0f} s, and a step {costs.step:.3g} s. Give at least "
            f"--minutes {math.ceil(minutes + 1.1 * lacking / 60)}."
        )


def _usable_tokens(config: Config, costs: Costs, seconds: float) -> float:
    """The tokens beyond which more would only take time to tokenize, or to keep features of."""
    tokens = min(2 * seconds / costs.trained_token, _READING_SHARE * seconds * job.TOKENIZING)
    cached = _CACHE_SHARE * seconds / costs.read_token
    return min(tokens, cached) if config.data.feature_cache else tokens


def _tokens_per_row(data: Dataset, config: Config, info: TargetInfo) -> float:
    """The mean tokens of the first rows' JSON, whose keys stand in for the template's markup."""
    longest = info.lengths(config.data).max_length
    texts = [
        row.text[: 8 * longest].encode(errors="replace").decode()
        for source in data.sources
        for row in itertools.islice(source.rows(lambda size: None), 50)
    ]
    lengths = [min(len(info.tokenizer.encode(text, verbose=False)), longest) for text in texts]
    return max(sum(lengths), 1) / max(len(lengths), 1)
