"""What `eval` reports, as plain data. docs/evaluation.md explains each key."""

from typing import NotRequired, TypedDict


class Length(TypedDict):
    accept_length: float
    interval: list[float]


class Summary(Length):
    """One drafter on one set of prompts."""

    drafter: str
    data: str
    prompts: int
    cut_share: float
    mean_of_means: float
    rounds: int
    slot_acceptance: list[float]
    histogram: list[int]
    trees: dict[str, Length]
    lead: NotRequired[float]  # over the first drafter, which has none
    lead_interval: NotRequired[list[float]]


class Evaluation(TypedDict):
    target: str
    temperature: float
    results: list[Summary]
