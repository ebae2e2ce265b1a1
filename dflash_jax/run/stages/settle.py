"""The first stage, which `plan` shares: every setting that can be settled without the data."""

import dataclasses
import math

import numpy as np

from dflash_jax.config.keys import Settings, check, settings_of
from dflash_jax.config.schema import DrafterConfig, TrainConfig
from dflash_jax.data.sample import Sampled, sample_documents
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.evaluation.fit import fitted, read_drafter_for
from dflash_jax.formats.checkpoints import stored_spec
from dflash_jax.formats.engine import Stored
from dflash_jax.logs import duration, log
from dflash_jax.planning.images import Images
from dflash_jax.planning.job import ANSWER_TOKENS, PROMPT_TOKENS
from dflash_jax.run.clock import WRITING, Clock, spent_already
from dflash_jax.run.decisions import Decisions
from dflash_jax.run.folder import RunFolder
from dflash_jax.run.job import Job
from dflash_jax.run.request import RunRequest
from dflash_jax.settings.architecture import check_unchanged
from dflash_jax.settings.best import best_settings, writing_precision
from dflash_jax.settings.budget import budget_settings, drill_settings
from dflash_jax.settings.estimator import Estimator, Machine
from dflash_jax.settings.lengths import LONGEST, lengths_for
from dflash_jax.settings.resolve import EPOCHS, reach_of
from dflash_jax.settings.time_limit import CPU_PACK, costs_of, fit_to_clock
from dflash_jax.target.info import TargetInfo

_ANSWERS = ANSWER_TOKENS / (PROMPT_TOKENS + ANSWER_TOKENS)  # of a chat's tokens


def settle(
    request: RunRequest, info: TargetInfo, machine: Machine, tokens: int | None = None
) -> Job:
    """Adds what suits the target, the data and the time. It writes nothing.

    For a plan, `tokens` stand in for the data.
    """
    folder = request.folder
    existing, warm_start = _find_origin(request.config.drafter, folder, info)
    decisions = _standing_decisions(request)
    if folder.has_checkpoint():
        return Job(request, info, existing, warm_start, folder.stored_config(), decisions)

    sample = sample_of(request, info)
    request = with_lengths(request, sample, info, existing, machine)
    chosen = best_settings(request.settings, info)
    if request.writes and not request.config.answering_servers:
        chosen |= writing_precision(request.settings, info, machine)
        info = dataclasses.replace(info, in_fp8=info.in_fp8 or "target.precision" in chosen)
    images = _images_of(sample)
    estimator = Estimator(request.with_settings(chosen).config, info, machine, existing, images)
    likely = math.inf
    if follows_budget := request.config.train.follow_budget and not existing:
        likely = _likely_tokens(request, sample, tokens, estimator)
        chosen |= budget_settings(request.settings, info, _ANSWERS * likely)
        estimator = Estimator(request.with_settings(chosen).config, info, machine, existing, images)
        chosen |= drill_settings(request.settings, _ANSWERS * likely, estimator)
    if request.config.train.minutes:
        given = request.settings, chosen, info, machine, existing, request.given_data
        fit = decisions.fit or fit_to_clock(*given, request.writes, images)
        decisions = decisions.model_copy(update={"fit": fit})
        defaults = settings_of(request.with_settings(chosen).config)
        if changed := {key: value for key, value in fit.settings.items() if value != defaults[key]}:
            log.info("clock: to fit the time on this hardware, %s", _as_typed(changed))
        request = request.with_settings(check(fit.settings))
    if follows_budget:
        log.info(f"budget: about {_ANSWERS * likely:,.0f} tokens of answers")
    if chosen := {key: value for key, value in chosen.items() if key not in request.settings}:
        log.info("%s: %s", "best" if request.config.train.best else "chosen", _as_typed(chosen))
    request = request.with_settings(chosen)
    return Job(request, info, existing, warm_start, None, decisions, likely, images)


def sample_of(request: RunRequest, info: TargetInfo) -> list[Sampled]:
    if not (request.given_data and info.tokenizer):
        return []
    config = request.config
    encoder = info.encoder(config.data, min(info.longest_document, LONGEST), quietly=True)
    answer = min(ANSWER_TOKENS, config.generate.max_new_tokens) if request.writes else None
    return sample_documents(request.given_data, encoder, answer)


def with_lengths(
    request: RunRequest,
    sample: list[Sampled],
    info: TargetInfo,
    existing: DrafterSpec | None = None,
    machine: Machine | None = None,
) -> RunRequest:
    likely = request.with_settings(best_settings(request.settings, info))
    reach = reach_of(likely.config, info, existing)
    is_small = machine and not machine.gpu.capability and request.config.train.minutes
    usual = CPU_PACK if is_small else info.lengths(request.config.data).max_length
    longest = min(info.longest_document, LONGEST)
    if lengths := lengths_for(likely.config, sample, usual, longest, reach):
        log.info("data: for chats so long, %s", _as_typed(lengths))
    return request.with_settings(lengths)


def _images_of(sample: list[Sampled]) -> Images:
    if not sample:
        return Images()
    each = [(x.image_tokens > 0, x.image_tokens, x.image_values, x.answers[-1] + 1) for x in sample]
    return Images(*np.average(each, axis=0, weights=[x.weight for x in sample]).tolist())


def _likely_tokens(
    request: RunRequest, sample: list[Sampled], tokens: int | None, estimator: Estimator
) -> float:
    """The different tokens of text that the data has, and the steps and the time can reach."""
    train, text = request.config.train, estimator.images.text_share
    limits = [tokens or (request.config.generate.rows or math.inf) * estimator.chat_tokens()]
    if request.given_data:
        limits = [sum(len(x.answers) * x.weight for x in sample) / _ANSWERS]
    if train.steps is not None:
        packs = train.packs_per_step or estimator.machine.gpus * estimator.machine.hosts
        limits.append(text * train.steps * packs * estimator.outline.tokens)
    if train.minutes and request.writes:
        limits.append(text * train.writing_share * 60 * train.minutes * estimator.writing_rate)
    elif train.minutes:
        limits.append(text * 60 * train.minutes / costs_of(estimator).trained_token)
    return min(limits)


def refuse_spent_minutes(job: Job, clock: Clock) -> None:
    """The minutes are those of the whole run, and are easily taken for those that are left."""
    minutes = job.config.train.minutes
    if job.earlier and minutes and minutes != job.decisions.minutes:
        if clock.budget <= 0:
            raise spent_already(clock)
        log.info("clock: the minutes are a total, of which %s are left", duration(clock.budget))


def _find_origin(
    asked: DrafterConfig, folder: RunFolder, info: TargetInfo
) -> tuple[DrafterSpec | None, Stored | None]:
    """The drafter that the run goes on from, and its weights unless they are a checkpoint's."""
    if folder.has_checkpoint():
        name = f"The run {folder.path}"
        spec = fitted(stored_spec(folder.checkpoints), name, info)
        check_unchanged(spec, name, asked)
        return spec, None
    if asked.init_from:
        start = read_drafter_for(asked.init_from, info)
        check_unchanged(start.spec, asked.init_from, asked)
        return start.spec, start
    return None, None


def _standing_decisions(request: RunRequest) -> Decisions:
    """A run without a checkpoint keeps what it has decided only if it is asked for the same."""
    decisions = Decisions.read(request.folder.clock)
    if not (request.config.train.minutes or _follows_epochs(request.config.train, decisions)):
        decisions = decisions.model_copy(update={"schedule_knots": [], "epochs": None})
    if request.folder.has_checkpoint():
        return decisions
    asked = {key: value for key, value in request.settings.items() if key != "out"}
    has_chats = request.writes and request.folder.chats.exists()
    if decisions.asked == asked and has_chats == request.writes:
        return decisions
    spent = {WRITING: decisions.spent.get(WRITING, 0.0)} if has_chats else {}
    return Decisions(asked=asked, spent=spent)


def _follows_epochs(train: TrainConfig, decisions: Decisions) -> bool:
    """Whether a run that writes as it trains is still asked for the length that it began with."""
    if train.steps is None:
        return (train.epochs or EPOCHS) == decisions.epochs
    return bool(decisions.epochs) and train.steps == decisions.schedule_knots[-1][0]


def _as_typed(settings: Settings) -> str:
    return " ".join(f"{key}={value}" for key, value in settings.items())
