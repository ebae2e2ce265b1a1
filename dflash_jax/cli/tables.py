"""The results of `eval` and `plan`, and the config's keys, as text."""

from __future__ import annotations

import datetime
import textwrap
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from dflash_jax.config.keys import described_keys
from dflash_jax.evaluation.summary import Summary

if TYPE_CHECKING:
    from dflash_jax.planning.splits import Estimate, Plan


def keys_help() -> str:
    lines = ["\b", "Settings, as KEY=VALUE or in the CONFIG file:"]  # \b stops click's reflowing
    for key, default, _, meaning in described_keys():
        text = f"{key:<25}{meaning} [default: {default}]".replace("default: required", "required")
        lines += textwrap.wrap(text, 98, subsequent_indent=" " * 25, break_on_hyphens=False)
    return "\n".join(lines)


def describe_evaluation(results: Sequence[Summary]) -> str:
    lines, heading = [], None
    for result in results:
        if heading != (heading := result["data"]):
            lines.append(
                f"\n{heading}: {result['prompts']} prompts, {result['cut_share']:.0%} of the "
                "answers cut at the limit"
            )
        lines += [f"  {result['drafter']}", *(f"    {a:<20}{b}" for a, b in _rows(result))]
    return "\n".join(lines).lstrip()


def _rows(result: Summary) -> list[tuple[str, str]]:
    def estimate(value: float, interval: Sequence[float], sign: str = "") -> str:
        return f"{value:{sign}.3f}  (95%: {interval[0]:{sign}.3f} to {interval[1]:{sign}.3f})"

    def columns(values: Any, form: str) -> str:
        return "".join(f"{value:>6{form}}" for value in values)

    rows = [("acceptance length", estimate(result["accept_length"], result["interval"]))]
    if "lead" in result:
        rows.append(("over the first", estimate(result["lead"], result["lead_interval"], "+")))
    rows.append(("mean over prompts", f"{result['mean_of_means']:.3f}"))
    for budget, tree in result["trees"].items():
        rows.append((f"tree of {budget}", estimate(tree["accept_length"], tree["interval"])))
    shares = [count / result["rounds"] for count in result["histogram"]]
    return [
        *rows,
        ("k", columns(range(1, len(shares) + 1), "")),
        ("slot k accepted", columns(result["slot_acceptance"], ".0%")),
        ("rounds that gain k", columns(shares, ".0%")),
    ]


def describe_plan(result: Plan) -> str:
    def line(split: Estimate) -> str:
        gpus = "{target_gpus} shared" if split["shared"] else "{target_gpus} + {drafter_gpus}"
        columns = "{target_gib:>12} {drafter_gib:>13} {steps:>11,} {tokens_per_s:>11,}"
        time = datetime.timedelta(seconds=split["seconds"]) if split["fits"] else "does not fit"
        marks = [name for name in ("run", "best") if result.get(name) == split]
        figures = f"{gpus.format_map(split):>17} {columns.format_map(split)}"
        return f"{figures} {time!s:>18}  {', '.join(marks)}"

    parts = result["run"]["drafter_parts_gib"]
    rows = result["splits"] + [result["run"]] * (result["run"] not in result["splits"])
    lines = [
        f"{result['drafter']['weights'] / 1e6:,.0f}M drafter weights, about {result['tokens']:,} "
        f"tokens of data, {result['gpus']} x {result['card']}. All figures are estimates.",
        " target + drafter   target GiB   drafter GiB       steps    tokens/s               time",
        *(line(split).rstrip() for split in rows),
        "A drafter GPU of this run holds (GiB): "
        + ", ".join(f"{n} {s}" for n, s in parts.items() if s),
    ]
    if not (best := result["best"]):
        return "\n".join([*lines, "Nothing fits. Lower train.anchors, or set train.remat=true."])
    first = 0 if best["shared"] else best["target_gpus"]
    target, drafter = (
        ",".join(map(str, r)) for r in (range(best["target_gpus"]), range(first, result["gpus"]))
    )
    return "\n".join([*lines, f"Fastest: --target-gpus {target} --drafter-gpus {drafter}"])
