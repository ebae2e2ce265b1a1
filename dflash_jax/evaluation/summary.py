"""What `eval` reports for one drafter on one set of prompts, as plain data and as a table."""

from collections.abc import Sequence
from typing import Any

from dflash_jax.evaluation.acceptance import Acceptance

Summary = dict[str, Any]


def summarize(found: Acceptance, drafted: int, first: Acceptance | None) -> Summary:
    """`first` is the drafter that this one is compared with, on the same answers."""
    summary = {
        **_length(found),
        "mean_of_means": found.mean_of_means,
        "rounds": sum(map(len, found.rounds)),
        "slot_acceptance": found.by_slot(drafted).tolist(),
        "histogram": found.histogram(drafted).tolist(),
        "trees": {str(budget): _length(tree) for budget, tree in found.trees.items()},
    }
    if first:
        summary |= {"lead": found.length - first.length, "lead_interval": found.interval(first)}
    return summary


def _length(found: Acceptance) -> Summary:
    return {"accept_length": found.length, "interval": found.interval()}


def describe(results: Sequence[Summary]) -> str:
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
