"""The results of `eval`, `bench`, `tune` and `doctor`, and the config's keys, as text."""

from __future__ import annotations

import itertools
import json
import math
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dflash_jax.config.keys import described_keys
from dflash_jax.config.sampler import Sampler
from dflash_jax.data.logs.paths import as_text
from dflash_jax.data.prompts import described
from dflash_jax.evaluation.summary import Bench, Summary, Tuned
from dflash_jax.formats.gain import Gain
from dflash_jax.logs import duration

if TYPE_CHECKING:
    from dflash_jax.commands.doctor.findings import Checkup


def keys_help() -> str:
    lines = ["\b", "Settings, as KEY=VALUE or in the CONFIG file:"]  # \b stops click's reflowing
    keys = list(described_keys())
    width = 2 + max(len(key) for key, *_ in keys)
    for key, default, _, meaning in keys:
        text = f"{key:<{width}}{meaning} [default: {default}]"
        text = text.replace("default: required", "required")
        lines += textwrap.wrap(text, 98, subsequent_indent=" " * width, break_on_hyphens=False)
    return "\n".join(lines)


def describe_evaluation(results: Sequence[Summary]) -> str:
    lines = []
    for data, group in itertools.groupby(results, lambda result: result["data"]):
        drafters = list(group)
        first, added = drafters[0], drafters[0].get("added_context")
        behind = f" behind {added:,} tokens of other text" if added else ""
        lines.append(
            f"\n{data}: {described(first['prompts'], first['later_turns'])}{behind}, "
            f"{first['cut_share']:.0%} of the answers cut at the limit"
        )
        for result in drafters:
            lines.append(f"  {result['drafter']}")
            lines += [f"    {name:<20}{cells}".rstrip() for name, cells in _rows(result)]
        if len(drafters) > 1:
            lines += ["", *(f"  {line}" for line in _side_by_side(drafters))]
    return "\n".join(lines).lstrip()


def _rows(result: Summary) -> list[tuple[str, str]]:
    def estimate(value: float, interval: Sequence[float], sign: str = "") -> str:
        return f"{value:{sign}.3f}  (95%: {interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})"

    rows = [
        (f"For {Sampler(**result['sampling']).requests}, with greedy drafts:", ""),
        ("acceptance length", estimate(result["accept_length"], result["interval"])),
    ]
    if "lead" in result:
        rows.append(("over the first", estimate(result["lead"], result["lead_interval"], "+")))
    if plain := result.get("accept_length_without"):
        kept = result["accept_length"] / plain
        rows.append(("without that text", f"{plain:.3f}  (it keeps {kept:.0%})"))
    rows.append(("mean over prompts", f"{result['mean_of_means']:.3f}"))
    for kind in result["by_kind"] if len(result["by_kind"]) > 1 else ():
        share = f"({kind['share']:.0%} of the tokens)"
        rows.append((f"in {kind['kind']}", f"{kind['accept_length']:.3f}  {share}"))
    rows += _groups(result)
    for budget, tree in result["trees"].items():
        rows.append((f"tree of {budget}", estimate(tree["accept_length"], tree["interval"])))
    shares = [count / result["rounds"] for count in result["histogram"]]
    rows += [
        ("k", _columns(range(1, len(shares) + 1), "")),
        ("slot k accepted", _columns(result["slot_acceptance"], ".0%")),
        ("rounds that gain k", _columns(shares, ".0%")),
        (
            "served with k tokens",
            _columns([at["accept_length"] for at in result["by_tokens"]], ".2f"),
        ),
        *((f"Warning: {text}", "") for text in result["warnings"]),
    ]
    rows += _estimate(result)
    if sampled := result["sampled"]:
        sampler = Sampler(**{key: sampled[key] for key in result["sampling"]})  # type: ignore[literal-required]
        rows.append((f"For {sampler.requests}, with {sampled['drafts']} drafts:", ""))
        rows.append(("acceptance length", estimate(sampled["accept_length"], sampled["interval"])))
        rows += _groups(sampled)
        for drafts, by_tokens in sampled["by_drafts"].items():
            lengths = [at["accept_length"] for at in by_tokens]
            rows.append((f"k {drafts} drafts", _columns(lengths, ".2f")))
        rows += _estimate(sampled)
    return rows


def _groups(result: Any) -> list[tuple[str, str]]:
    return [
        (
            f"  {as_text(x['value'])[:60]} ",
            f"{x['accept_length'] or math.nan:.3f}  ({x['prompts']} prompts)",
        )
        for x in result.get("groups", ())
    ]


def _columns(values: Any, form: str) -> str:
    return "".join(f"{value:>6{form}}" for value in values)


def _estimate(result: Any) -> list[tuple[str, str]]:
    if not (gain := Gain.read(result)):
        return []
    return [
        (f"{gain.heading}:", ""),
        ("requests at once", _columns([at.concurrency for at in gain.speedup], "")),
        ("best tokens", _columns([at.tokens for at in gain.speedup], "")),
        ("speed-up", _columns([at.speedup for at in gain.speedup], ".2f")),
        (gain.verdict, ""),
    ]


def _side_by_side(results: Sequence[Summary]) -> list[str]:
    """The settings in which drafters differ, their time, τ and speed-ups."""

    def shown(value: Any) -> str:
        text = "-" if value is None else value if isinstance(value, str) else json.dumps(value)
        return text if len(text) <= 28 else f"…{text[-27:]}"

    keys = dict.fromkeys(key for result in results for key in result["settings"])
    rows: dict[str, list[Any]] = {"": [result["drafter"] for result in results]}
    for key in keys:
        values = [result["settings"].get(key) for result in results]
        recorded = [result["settings"][key] for result in results if key in result["settings"]]
        if any(value != recorded[0] for value in recorded):
            rows[key] = values
    times = (result["train_seconds"] for result in results)
    rows["time"] = [duration(seconds) if seconds else "-" for seconds in times]
    rows["acceptance length"] = [f"{result['accept_length']:.3f}" for result in results]
    for at in zip(*(result.get("speedup", ()) for result in results), strict=True):
        rows[f"speed-up at {at[0]['concurrency']}"] = [f"{one['speedup']:.2f}x" for one in at]
    if all(sampled := [result["sampled"] for result in results]):
        rows["sampled: acceptance length"] = [f"{x['accept_length']:.3f}" for x in sampled if x]
        for at in zip(*(x.get("speedup", ()) for x in sampled if x), strict=True):
            name = f"sampled: speed-up at {at[0]['concurrency']}"
            rows[name] = [f"{one['speedup']:.2f}x" for one in at]
    return aligned([[name, *map(shown, values)] for name, values in rows.items()])


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The first column to the left, and the others to the right."""
    first, *widths = (max(map(len, column)) for column in zip(*rows, strict=True))
    return ["   ".join([row[0].ljust(first), *map(str.rjust, row[1:], widths)]) for row in rows]


def describe_bench(bench: Bench) -> str:
    def shown(value: float | None, form: str) -> str:
        return "-" if value is None else form.format(value)

    rows = [["requests at once", "tokens/s", "baseline", "speed-up", "served τ", "replayed τ"]]
    for result in bench["results"]:
        rates = result["tokens_per_s"], result["baseline_tokens_per_s"]
        lengths = result["accept_length"], result["replay_accept_length"]
        rows.append([str(result["concurrency"]), *(shown(rate, "{:,.1f}") for rate in rates)])
        rows[-1] += [shown(result["speedup"], "{:.2f}x"), *(shown(x, "{:.3f}") for x in lengths)]
    tokens = f", {bench['tokens']} speculative tokens" if bench["tokens"] else ""
    prompts = described(bench["prompts"], bench["later_turns"])
    heading = f"{bench['engine']} serving {bench['model']}{tokens}; {prompts}"
    return "\n".join([heading, *aligned(rows), *(note["text"] for note in bench["notes"])])


def describe_tuning(tuned: Tuned) -> str:
    plain, *trials = tuned["trials"]
    lines = []
    for sampling, group in itertools.groupby(
        enumerate(plain["results"]), lambda x: x[1]["sampling"]
    ):
        at = [n for n, _ in group]
        rows = [
            ["requests at once", *(str(plain["results"][n]["concurrency"]) for n in at), "τ"],
            [
                "no drafter, tokens/s",
                *(f"{plain['results'][n]['tokens_per_s']:,.0f}" for n in at),
                "-",
            ],
        ]
        for trial in filter(lambda trial: trial["results"], trials):
            length = trial["results"][at[0]]["accept_length"]
            rows.append([trial["name"] + " *" * (trial["name"] == tuned["best"])])
            rows[-1] += [f"{trial['results'][n]['speedup']:.2f}x" for n in at]
            rows[-1].append(f"{length:.2f}" if length else "-")
        lines += [
            f"vLLM on {tuned['card']}, for {Sampler(**sampling).requests}:",
            *aligned(rows),
            "",
        ]
    lines += [
        f"Not measured: {trial['name']}. {trial['error']}" for trial in trials if trial["error"]
    ]
    return "\n".join([*lines, tuned["verdict"], "The fastest command:", tuned["command"]])


def describe_checkup(result: Checkup) -> str:
    """The report is indented, which makes it a block of code wherever it is pasted."""
    report = [f"{name}: {value}" for name, value in result["facts"].items()]
    for check in result["checks"]:
        mark = "ok" if check["passed"] else "FAILED"
        report.append(f"{mark:<7}{check['name']}: {check['detail']} ({check['seconds']} s)")
        report += [f"       Fix: {check['fix']}"] * bool(check["fix"])
    verdict = "All checks passed." if result["passed"] else "Mend the first failure first."
    indented = textwrap.indent("\n".join(report), "    ")
    return f"{verdict} To report a problem, paste this:\n\n{indented}"
