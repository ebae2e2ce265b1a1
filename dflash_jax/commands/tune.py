"""`tune`: the user's vLLM without a drafter and with a few options, one server at a time."""

import contextlib
import functools
import json
import re
import shlex
import shutil
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

from dflash_jax import frontend
from dflash_jax.commands.bench import model_to_ask, read_requests
from dflash_jax.config.schema import Config
from dflash_jax.data.images.tokens import has_images
from dflash_jax.data.sources import Dataset, eval_data_of
from dflash_jax.data.templates.rendering import run_variables
from dflash_jax.drafter.spec import DrafterSpec
from dflash_jax.errors import UserError
from dflash_jax.evaluation.fit import fitted
from dflash_jax.evaluation.search import Search
from dflash_jax.evaluation.summary import Trial, Tuned
from dflash_jax.files import read_json
from dflash_jax.formats.engine import add_notes
from dflash_jax.formats.engine_config import spec_of
from dflash_jax.formats.gain import Gain
from dflash_jax.formats.load import find_drafter
from dflash_jax.formats.notes import read_notes
from dflash_jax.formats.serving import serving, vllm_arguments
from dflash_jax.formats.tuning import Measured, Options, Tuning, figures_of
from dflash_jax.logs import duration, log
from dflash_jax.run.folder import run_around
from dflash_jax.run.recorded import held_out_prompts
from dflash_jax.servers.engines import Prompt, Server
from dflash_jax.servers.load import OutOfTime, Rate, Workload
from dflash_jax.servers.vllm import ServerError, StillStarting, cause_in, running
from dflash_jax.target.gpus import gpu_name
from dflash_jax.target.info import TargetInfo, target_of

_PROMPTS = 256  # at most
_SERVERS = 7  # that the time is divided among
_OURS = re.compile(r"--speculative[-_]config.*|-sc|--spec-.*|--api[-_]key.*|--uds.*")


class Asked(NamedTuple):
    vllm: list[str]  # the command, which may go on with `serve` and flags
    concurrencies: Sequence[int]
    minutes: float
    max_new_tokens: int


def tune(config: Config, name: str, data: Dataset | None, asked: Asked, started: float) -> Tuned:
    folder = find_drafter(name).absolute()
    if not (folder / "config.json").is_file():
        raise UserError(f"vLLM cannot serve the checkpoint {name}. Run `dflash-jax export` on it.")
    info, notes = target_of(config.target, with_tokenizer=False, to_load=False), read_notes(folder)
    spec = spec_of(read_json(folder / "config.json"), str(folder / "config.json"))
    fitted(spec, name, info)
    plain = _plain_command(asked.vllm, config, info, spec)

    def command(options: Options) -> list[str]:
        stated = options.speculative_config(spec.variant.method, str(folder))
        return [*plain, "--speculative-config", json.dumps(stated)]

    sampler, prompts = info.sampler(config.serving), _prompts(folder, data)
    samplers = list(dict.fromkeys([sampler.at(sampler.temperature), sampler.at(0)]))
    workload = Workload(prompts, samplers, sorted(set(asked.concurrencies)), asked.max_new_tokens)
    search = Search(
        printed=Options.estimated(notes, spec.drafted),
        numbers=[at.tokens for gain in Gain.noted(notes) for at in gain.speedup],
        is_sampled=bool(sampler.temperature),
        may_adapt="--enable-lora" not in plain,
    )
    logs = Path(tempfile.mkdtemp(prefix="dflash-tune-"))
    trials = _Trials(config, workload, logs, started + 60 * asked.minutes)
    with frontend.current().catching_termination():
        try:
            trials.run(plain, command, search)
        except (OutOfTime, StillStarting) as late:
            raise UserError(
                f"--minutes {asked.minutes:g} is too short to start and measure vLLM with and "
                f"without the drafter. {late} Give more."
            ) from None
    if not trials.failures:
        shutil.rmtree(logs)

    best = search.best
    tuning = Tuning(card=_gpu(), options=best, results=search.trials[best])
    return Tuned(
        target=info.name,
        card=tuning.card,
        trials=trials.summary(search),
        best=str(best),
        pays=tuning.pays,
        verdict=tuning.verdict,
        command=shlex.join(command(best) if tuning.pays else plain),
        recorded=_record(tuning, folder, spec, notes),
    )


def _plain_command(
    vllm: list[str], config: Config, info: TargetInfo, spec: DrafterSpec
) -> list[str]:
    """The command without a drafter. If the user's names a model, it is whole."""
    at = vllm.index("serve") if "serve" in vllm else len(vllm)
    program, flags = vllm[:at], vllm[at + 1 :]
    if taken := next(filter(_OURS.fullmatch, flags), None):
        raise UserError(f"tune sets or needs no {taken.partition('=')[0]}. Leave it out of --vllm.")
    if not (program and shutil.which(program[0])):
        raise UserError(
            f"There is no command {''.join(program[:1])!r}. Install vLLM in an environment of its "
            "own, and name its command with --vllm."
        )
    if flags and (not flags[0].startswith("-") or "--model" in flags):
        return vllm
    if "vLLM" not in (known := serving(spec, info.model_type)).engines:
        raise UserError(" ".join(known.caveats))
    notes: dict[str, Any] = {"target": info.name, "chat_template": info.template}
    notes |= {"trust_remote_code": info.trust_remote_code}
    notes |= {"adapter": info.adapter.notes(info.name)} if info.adapter else {}
    return [*program, "serve", *vllm_arguments(notes), *flags]


def _prompts(folder: Path, data: Dataset | None) -> Sequence[Prompt]:
    """By default those that the drafter's run evaluates on."""
    if not data and (run := run_around(folder)):
        data = eval_data_of(run.stored_config().data)
        if not data and (held_out := held_out_prompts(run)):
            if any(map(has_images, held_out)):
                raise UserError("The held-out prompts have images, so give some with --data.")
            return [(f"held-out prompt {n}", tokens) for n, tokens in enumerate(held_out, 1)]
    if not data:
        raise UserError(f"{folder} has no held-out prompts. Give some like your own with --data.")
    return read_requests(data, _PROMPTS)


class _Trials:
    def __init__(self, config: Config, workload: Workload, logs: Path, deadline: float) -> None:
        self._config, self._workload, self._logs, self._deadline = config, workload, logs, deadline
        self._baseline: list[Rate] = []
        self.failures: dict[Options, str] = {}

    def run(
        self, plain: list[str], command: Callable[[Options], list[str]], search: Search
    ) -> None:
        began = time.monotonic()
        with self._server(plain, 0, "no drafter") as server:
            starting = time.monotonic() - began
            self._workload.fit(server, (self._deadline - began) / _SERVERS - starting)
            self._baseline = self._workload.rates(server, self._deadline)
        each = 0.0  # the seconds of the latest server with a drafter
        while self._left > each or not search.trials:
            if not (options := search.next_options(is_last=self._left < 2 * each)):
                return
            began, search.trials[options] = time.monotonic(), []
            try:
                with self._server(command(options), len(search.trials), str(options)) as server:
                    search.trials[options] = self._measured(
                        self._workload.rates(server, self._deadline)
                    )
                each = time.monotonic() - began
                log.info("  %s", figures_of(search.trials[options]))
            except UserError as error:
                if options == search.printed:
                    raise
                log.warning("%s: %s", options, error)
                self.failures[options] = str(error)
        if untried := search.next_options(is_last=True):
            log.info("more --minutes would also try %s", untried)

    @property
    def _left(self) -> float:
        return self._deadline - time.monotonic()

    @contextlib.contextmanager
    def _server(self, command: list[str], number: int, what: str) -> Iterator[Server]:
        log.info("[%s left] vLLM with %s", duration(max(self._left, 0)), what)
        config, name = self._config, f"vllm-{number}"
        asked = config.generate.model_copy(update={"key_variable": ""})  # no key is meant for it
        variables = run_variables(config.data.thinking, config.data.template_args)
        choose = functools.partial(model_to_ask, None, config.target.model)
        with running({name: command}, self._logs, seconds=self._left) as urls:
            try:
                with Server("vLLM at", urls[name], asked, variables, choose) as server:
                    self._workload.warm_up(server)
                    yield server
            except OutOfTime:
                raise
            except UserError as error:
                file = self._logs / f"{name}.log"
                raise ServerError(f"{error} See {file}.\n{cause_in(file)}".strip()) from None

    def _measured(self, rates: list[Rate]) -> list[Measured]:
        return [
            Measured(
                concurrency=case.concurrency,
                sampling=case.sampler,
                prompts=case.prompts,
                tokens_per_s=rate.tokens_per_s,
                speedup=rate.tokens_per_s / plain.tokens_per_s,
                accept_length=rate.accept_length,
            )
            for case, rate, plain in zip(self._workload.cases, rates, self._baseline, strict=True)
        ]

    def summary(self, search: Search) -> list[Trial]:
        """The first is without a drafter."""
        every = {None: self._measured(self._baseline)} | search.trials
        return [
            Trial(
                name=str(options or "no drafter"),
                options=options.model_dump(mode="json") if options else None,
                results=[result.model_dump() for result in results],
                error=self.failures.get(options) if options else None,
            )
            for options, results in every.items()
        ]


def _gpu() -> str:
    """Asked only once the servers have ended, since torch may take some of its memory."""
    return re.sub(r"[^\w .,=+-]", "", gpu_name() or "") or "a CPU"


def _record(tuning: Tuning, folder: Path, spec: DrafterSpec, notes: dict[str, Any]) -> bool:
    """Only an export of ours is written to, and only if it is still the one that was measured."""
    if not notes or (folder / "config.json").is_symlink() or read_notes(folder) != notes:
        log.info("the measurement is not recorded. That needs a run, or a folder from `export`")
        return False
    try:
        add_notes(folder, spec, {"tuning": tuning.model_dump(mode="json")})
    except OSError as error:
        log.warning("the measurement is not recorded: %s", error)
        return False
    return True
