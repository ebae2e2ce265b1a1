"""What `eval`, `bench` and `tune` report. The docs explain each key."""

from typing import Any, NotRequired, TypedDict


class Length(TypedDict):
    accept_length: float
    interval: list[float]


class AtTokens(TypedDict):
    tokens: int
    accept_length: float


class AtConcurrency(TypedDict):
    concurrency: int
    tokens: int
    speedup: float


class OfKind(TypedDict):
    kind: str
    share: float  # of the tokens
    accept_length: float


class Group(TypedDict):
    """The prompts that have one value in the column of `--by`."""

    value: Any
    prompts: int
    accept_length: float | None


class AtServing(Length):
    """The same prompts, answered as `serving.*` says, and drafted in the better way."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    drafts: str
    by_tokens: list[AtTokens]
    by_drafts: dict[str, list[AtTokens]]
    cut_share: float
    context: int
    groups: NotRequired[list[Group]]
    sampling: NotRequired[dict[str, Any]]
    card: NotRequired[str]
    speedup: NotRequired[list[AtConcurrency]]
    gain_ends: NotRequired[int | None]


class Summary(Length):
    """One drafter on one set of prompts."""

    drafter: str
    data: str
    prompts: int
    later_turns: int  # how many of those follow an answer
    by_kind: list[OfKind]
    groups: NotRequired[list[Group]]
    cut_share: float
    warnings: list[str]
    mean_of_means: float
    rounds: int
    slot_acceptance: list[float]
    histogram: list[int]
    trees: dict[str, Length]
    by_tokens: list[AtTokens]
    context: int
    sampling: dict[str, Any]  # of the answers that all else is about
    sampled: AtServing | None  # None if the target is served greedily
    # The estimate, and what a run or an export records of its training.
    card: NotRequired[str]
    speedup: NotRequired[list[AtConcurrency]]
    gain_ends: NotRequired[int | None]
    settings: NotRequired[dict[str, Any]]
    train_seconds: NotRequired[float | None]
    added_context: NotRequired[int]  # tokens of other text before each prompt
    accept_length_without: NotRequired[float]  # that text
    lead: NotRequired[float]  # over the first drafter, which has none
    lead_interval: NotRequired[list[float]]


class Evaluation(TypedDict):
    target: str
    temperature: float
    results: list[Summary]


class Served(TypedDict):
    """A server at one concurrency. None is what is not known."""

    concurrency: int
    tokens_per_s: float
    baseline_tokens_per_s: float | None
    speedup: float | None
    accept_length: float | None
    replay_accept_length: float | None


class Note(TypedDict):
    cause: str
    text: str


class Bench(TypedDict):
    engine: str
    model: str
    prompts: int
    later_turns: int
    tokens: int | None  # speculative, in a round
    results: list[Served]
    notes: list[Note]
    shortfalls: NotRequired[list[str]]  # with a least speed-up: why the server fails that gate


class Trial(TypedDict):
    name: str
    options: dict[str, Any] | None  # None is no drafter
    results: list[dict[str, Any]]
    error: str | None  # why it has no results


class Tuned(TypedDict):
    target: str
    card: str
    trials: list[Trial]
    best: str  # the name of the best trial with the drafter
    pays: bool
    verdict: str
    command: str  # the fastest, which has no drafter unless one pays
    recorded: bool  # in the drafter's export
