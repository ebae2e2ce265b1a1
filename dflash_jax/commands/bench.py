"""Measuring a running server against its baseline, and against a drafter's replay."""

import contextlib
import functools
from collections.abc import Sequence
from typing import Any

from dflash_jax.config.sampler import Sampler, request_fields, stated_in
from dflash_jax.config.schema import Config
from dflash_jax.data.chats import Chat, Example, Text
from dflash_jax.data.images.parts import as_parts, images_of
from dflash_jax.data.prompts import read_turns
from dflash_jax.data.records import Records
from dflash_jax.data.rows import BadRow
from dflash_jax.data.sources import Dataset
from dflash_jax.data.templates.rendering import run_variables
from dflash_jax.errors import UserError, did_you_mean
from dflash_jax.evaluation.diagnosis import Replayed, diagnose, missing_speculation
from dflash_jax.evaluation.summary import Bench, Note, Served
from dflash_jax.files import cache_home, folder_of
from dflash_jax.formats.gain import Gain
from dflash_jax.formats.notes import read_notes
from dflash_jax.formats.setup import ADAPTER_NAME
from dflash_jax.formats.tuning import Options
from dflash_jax.frontend import progress
from dflash_jax.servers.engines import Server, Timing
from dflash_jax.target.adapter import is_adapter

Prompts = list[tuple[str, Chat]]  # each with its place in the data


def bench(
    config: Config,
    urls: tuple[str, str | None],
    data: Dataset,
    count: int,
    concurrencies: Sequence[int],
    drafter: tuple[str, Config] | None,
    model: str | None,
    min_speedup: float | None,
) -> Bench:
    """`urls` are the server's and the baseline's. A drafter comes with its replay's config."""
    prompts = read_requests(data, count)
    variables = run_variables(config.data.thinking, config.data.template_args)
    choose = functools.partial(model_to_ask, model, drafter[1].target.model if drafter else None)
    temperature, limit = config.generate.temperature, config.generate.max_new_tokens
    fields = request_fields(stated_in(config.serving) | {"temperature": temperature})
    with contextlib.ExitStack() as stack:
        server, *baselines = (
            stack.enter_context(Server(flag, url, config.generate, variables, choose))
            for flag, url in zip(("--server", "--baseline"), urls, strict=True)
            if url is not None
        )
        replayed = _replay(*drafter, prompts, limit, temperature) if drafter else None
        if replayed:
            fields = Sampler(**replayed.summary["sampling"]).fields()
        fields["max_tokens"] = limit
        # The first request also warms a server up.
        first, *_ = [each.ask(prompts[0], fields) for each in (server, *baselines)]
        timings = [
            [_time(each, prompts, fields, n) for each in (server, *baselines)]
            for n in concurrencies
        ]

        own, notes = timings[0][0], []
        if not own.speculation:
            has_metrics = server.engine == "vLLM" and server.counters() is not None
            notes.append(missing_speculation(server.engine, has_metrics))
        elif replayed:
            notes += [Note(cause="replay", text=text) for text in replayed.summary["warnings"]]
            repeats = server.ask(prompts[0], fields).text == first.text
            notes += diagnose(own, replayed, repeats)
        for baseline in baselines:
            notes += _doubts(server, baseline, timings[0][1])
    result = Bench(
        engine=server.engine,
        model=server.model,
        prompts=len(prompts),
        later_turns=sum(chat.is_later_turn for _, chat in prompts),
        tokens=own.tokens_a_round,
        results=[
            _result(n, replayed, *pair) for n, pair in zip(concurrencies, timings, strict=True)
        ],
        notes=notes,
    )
    if min_speedup is not None:
        result["shortfalls"] = _shortfalls(result, min_speedup)
    return result


def _shortfalls(result: Bench, least: float) -> list[str]:
    has_none = any(note["cause"] == "no_drafter" for note in result["notes"])
    return ["the server shows no sign of a drafter"] * has_none + [
        f"the speed-up at {at['concurrency']} is {at['speedup']:.3f}, below {least:g}"
        for at in result["results"]
        if not (at["speedup"] or 0) >= least
    ]


def model_to_ask(
    named: str | None, target: str | None, models: list[str], adapters: list[str]
) -> str:
    """`named` is --model, and `target` that of the drafter."""
    if named:
        if (
            name := named if named in models else named.rpartition(":")[2]
        ) not in models + adapters:
            raise UserError(
                f"--model {named} is not served. {did_you_mean(named, models + adapters)}"
            )
        return name
    folder = folder_of(target) if target else None
    if not adapters or (folder and not is_adapter(folder)):
        return models[0]
    if ADAPTER_NAME in adapters:
        return ADAPTER_NAME
    if target and len(adapters) == 1:
        return adapters[0]
    raise UserError(
        f"The server has adapters, so choose with --model: {', '.join(models + adapters)}."
    )


def read_requests(data: Dataset, count: int) -> Prompts:
    return [(turn.row.place, turn.prompt) for turn in read_turns(data, count, _as_chat)]


def _as_chat(example: Example) -> Chat:
    if isinstance(example, Text):
        return Chat([{"role": "user", "content": example.text}])
    if not isinstance(example, Chat):
        raise BadRow("not_a_chat", "a server takes messages, not tokens")
    return example


def _time(server: Server, prompts: Prompts, fields: dict[str, Any], concurrency: int) -> Timing:
    """Too few prompts to keep so many requests going are all sent again."""
    sent = prompts * -(-2 * concurrency // len(prompts)) if concurrency > 1 else prompts
    with progress(f"{server.name}, {concurrency} at once", len(sent)) as advance:
        return server.time(sent, fields, concurrency, advance)


def _result(
    concurrency: int, replayed: Replayed | None, own: Timing, baseline: Timing | None = None
) -> Served:
    return Served(
        concurrency=concurrency,
        tokens_per_s=own.tokens_per_s,
        baseline_tokens_per_s=baseline.tokens_per_s if baseline else None,
        speedup=own.tokens_per_s / baseline.tokens_per_s if baseline else None,
        accept_length=own.accept_length,
        replay_accept_length=replayed.length(own.tokens_a_round) if replayed else None,
    )


def _doubts(server: Server, baseline: Server, timing: Timing) -> list[Note]:
    texts = []
    if timing.speculation:
        texts.append("The baseline speculates too, so the speed-up is not over plain decoding.")
    if baseline.model != server.model:
        texts.append(f"The baseline serves another model, {baseline.model}.")
    return [Note(cause="baseline", text=text) for text in texts]


def _replay(
    drafter: str, config: Config, prompts: Prompts, max_new_tokens: int, temperature: float
) -> Replayed:
    from dflash_jax.commands.evaluate import evaluate  # these load torch and jax
    from dflash_jax.formats.load import find_drafter
    from dflash_jax.target.info import target_of

    has_images = any(images_of(chat.messages) for _, chat in prompts)
    info = target_of(config.target.model_copy(update={"vision": has_images}))

    def lengths(thinking: bool | None) -> list[int]:
        arguments = config.data.template_args or {}
        if thinking != config.data.thinking:
            arguments = {
                k: v for k, v in arguments.items() if k not in ("enable_thinking", "thinking")
            }
        asked = config.data.model_copy(update={"thinking": thinking, "template_args": arguments})
        encoder, found = info.encoder(asked, info.longest_document, quietly=True), []
        for place, chat in prompts:
            try:
                found.append(len(encoder.prompt(chat)))
            except BadRow as bad:
                if thinking != config.data.thinking:
                    return []  # the template has no such mode
                raise UserError(f"{place} cannot be replayed: {bad.detail}. Remove it.") from None
        return found

    own, by_thinking = lengths(config.data.thinking), {on: lengths(on) for on in (True, False)}
    rows = [
        {
            "messages": list(map(as_parts, chat.messages)),
            "tools": chat.tools,
            "chat_template_kwargs": chat.variables,
        }
        for _, chat in prompts
    ]
    [summary] = evaluate(
        config,
        [drafter],
        [Dataset((Records(rows),), is_final=True)],
        prompts=None,
        max_new_tokens=max_new_tokens,
        temperature=temperature,
        seed=0,
        cache=cache_home() / "answers",
    )
    folder = find_drafter(drafter)
    notes = read_notes(folder) if (folder / "config.json").exists() else {}
    estimates: list[Any] = [gain.model_dump() for gain in Gain.noted(notes)] + [
        summary,
        summary["sampled"] or {},
    ]
    advised = {at["tokens"] for gain in estimates for at in gain.get("speedup", ())}
    printed = Options.printed(notes, len(summary["by_tokens"]))
    return Replayed(summary, own, by_thinking, advised | {printed.tokens}, printed.drafts)
