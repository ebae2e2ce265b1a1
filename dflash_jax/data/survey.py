"""The counts of a dataset for a plan: exact for a small one, and scaled from a sample otherwise."""

import collections
import dataclasses
import math
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
from jaxtyping import Int

from dflash_jax.config.schema import DataConfig
from dflash_jax.data.corpus import Corpus, Counts, DataCounts, answer_tokens, eval_prompt_count
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.mixing import repeats_for
from dflash_jax.data.packs import PackStream, fill_packs
from dflash_jax.data.prepare import open_store
from dflash_jax.data.prompts import read_turns
from dflash_jax.data.rows import Row
from dflash_jax.data.sources import Dataset
from dflash_jax.frontend import Advance
from dflash_jax.logs import log

SAMPLE_ROWS = 2000  # of each source
MUCH_DATA = 10**8  # tokens; assumed where a choice must be made before the data is read


class Survey(NamedTuple):
    counts: Counts
    tokens: int  # of all the data
    positions: Int[np.ndarray, " n"]  # of supervised tokens, each within its document


@dataclasses.dataclass(frozen=True)
class _Sample:
    name: str
    chosen: list[Row]
    hashes: list[str] = dataclasses.field(default_factory=list)

    @property
    def size(self) -> int:
        return len(self.chosen)

    def rows(self, advance: Advance) -> Iterator[Row]:
        return iter(self.chosen)


def survey(
    data: Dataset,
    asked: DataConfig,
    encoder: Encoder,
    pack_tokens: int,
    reach: int | None,
    scratch: Path,
) -> Survey:
    """The result reads a token store that is built in the folder `scratch`."""
    sample, scales = draw(data, SAMPLE_ROWS)
    if sampled := scales.max() > 1:
        log.info("data: the counts are scaled from a sample of %s rows", f"{sample.size:,}")
    store = open_store(scratch / "tokens", "", sample, encoder, asked.max_skipped)
    documents = np.arange(len(store.lengths))
    parts = store.by_source(documents)
    tokens = scales * [store.lengths[part].sum() for part in parts]
    positions = np.concatenate([np.flatnonzero(store.document(n)[1]) for n in documents.tolist()])
    if not sampled:
        counts = Corpus(store, asked, pack_tokens, data.seed, reach=reach).counts(
            encoder.vocab_size
        )
        return Survey(counts, round(tokens.sum()), positions)

    # A prompt that the sample has once stands for others like it. One that recurs does not.
    _, first, uses = np.unique(store.groups, return_index=True, return_counts=True)
    stands_for = np.repeat(scales, [len(part) for part in parts])[first]
    distinct = round(np.where(uses == 1, stands_for, 1).sum())
    prompts = eval_prompt_count(asked, distinct)
    repeats = repeats_for(tokens, asked.path, asked.weights) if asked.weights else 1
    trained = (tokens * repeats).sum() * (1 if asked.eval_path else 1 - prompts / distinct)
    stream = PackStream(store, documents, pack_tokens, data.seed, reach)
    packs = math.ceil(
        trained * stream.lengths.sum() / store.lengths.sum() / _tokens_per_pack(stream)
    )
    counts = DataCounts(packs, prompts, answer_tokens(stream), store, documents, encoder.vocab_size)
    return Survey(counts, round(tokens.sum()), positions)


def draw(data: Dataset, most: int) -> tuple[Dataset, np.ndarray]:
    """Up to so many rows from all over each source, and how many rows each stands for."""
    random, seen = np.random.default_rng(data.seed), collections.Counter[int]()
    kept: list[list[Row]] = [[] for _ in data.sources]
    for source, row in data.rows():  # reservoir sampling
        seen[source] += 1
        if seen[source] <= most:
            kept[source].append(row)
        elif (place := random.integers(seen[source])) < most:
            kept[source][place] = row
    samples = tuple(_Sample(s.name, rows) for s, rows in zip(data.sources, kept, strict=True))
    return dataclasses.replace(data, sources=samples, max_rows=None, is_final=True), np.array(
        [max(1, seen[n] / most) for n in range(len(kept))]
    )


def _tokens_per_pack(stream: PackStream) -> float:
    packs = fill_packs(stream.lengths.tolist(), stream.size)
    whole = packs[:-1] or packs  # the last holds only what was left
    return float(np.mean([stream.lengths[pack].sum() for pack in whole]))


def survey_prompts(data: Dataset, encoder: Encoder) -> tuple[int, float]:
    """The rows of data that is yet to be answered, and the mean length of their first prompts."""
    sample, scales = draw(data, SAMPLE_ROWS)
    prompts = [turn.prompt for turn in read_turns(sample, None, encoder.first_prompt, True)]
    rows = scales @ [source.size for source in sample.sources] * len(prompts) / sample.size
    return round(rows), float(np.mean([len(prompt) for prompt in prompts]))


def assumed_survey(
    tokens: int, chat: int, asked: DataConfig, pack_tokens: int, vocab_size: int
) -> Survey:
    """A survey of so many tokens in chats of the length `chat`, none of which exists yet."""
    # Heaps' law, through the 36,864 different tokens among the 6.9M that SmolLM2 wrote.
    seen = (np.arange(vocab_size) < 14 * math.sqrt(tokens)).astype(np.int64)
    prompts = eval_prompt_count(asked, max(tokens // chat, 2))
    counts = _AssumedCounts(math.ceil(tokens / pack_tokens), prompts, pack_tokens, seen)
    return Survey(counts, tokens, np.arange(chat // 5, chat))


class _AssumedCounts(NamedTuple):
    packs_per_epoch: int
    eval_prompts: int
    answer_tokens: int
    trained_tokens: Int[np.ndarray, " V"]

    def all_tokens(self) -> Int[np.ndarray, " V"]:
        return np.zeros_like(self.trained_tokens)
