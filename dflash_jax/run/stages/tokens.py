"""The stage from a run's rows to its packs and held-out prompts. A resumed run keeps its own."""

import contextlib
import os
import sys
import tempfile
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import numpy as np

from dflash_jax.config.stored import read_held_out
from dflash_jax.data.corpus import Corpus, prompts_to_take
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.growing import LATER_GROUPS, GrowingStream, Stream, later_groups
from dflash_jax.data.prepare import fingerprint_of, open_store
from dflash_jax.data.prompts import Turn, described, groups_of_turn, read_turns
from dflash_jax.data.store import TokenStore
from dflash_jax.errors import UserError
from dflash_jax.files import digest
from dflash_jax.formats.checkpoints import CheckpointRecord
from dflash_jax.logs import log
from dflash_jax.run.job import Job
from dflash_jax.run.migration import has_former_fingerprint
from dflash_jax.run.request import RunRequest
from dflash_jax.run.session import Session
from dflash_jax.run.stages.chats import Written
from dflash_jax.target.info import TargetInfo


class TrainingData(NamedTuple):
    encoder: Encoder
    corpus: Corpus  # of the token store
    stream: Stream  # its packs, and any that are written later
    prompts: list[list[int]]  # to evaluate on
    later_turns: int  # how many of those follow an answer
    evaluation: str  # a fingerprint of those and of their answers' limit

    @property
    def counts(self) -> Mapping[str, int]:
        """The rows that are `kept` and their `tokens`, so far."""
        if isinstance(self.stream, GrowingStream):
            return self.stream.counts
        return self.corpus.store.summary


@contextlib.contextmanager
def tokenized(
    job: Job, written: Written, resumed: CheckpointRecord | None, session: Session
) -> Iterator[TrainingData]:
    session.clock.begin("reading the data")
    data = _tokenize(job, written, resumed, session)
    later = job.folder.tokens / LATER_GROUPS
    if not written.paused:
        if session.cluster.is_leader:
            later.unlink(missing_ok=True)
        yield _announced(data)
        return
    corpus, seed = data.corpus, job.config.train.seed
    with (
        tempfile.TemporaryFile(dir=job.folder.path) as scratch,
        open(later if session.cluster.is_leader else os.devnull, "wb") as groups,
    ):
        left_out = [*corpus.kept_out, *corpus.held_out_groups]
        parts = corpus.store, corpus.stream, written.paused, data.encoder
        stream = GrowingStream(*parts, left_out, seed, scratch, groups)
        if not written.paused.results:
            stream.reach(sys.maxsize)
        yield _announced(data._replace(stream=stream))


def _announced(data: TrainingData) -> TrainingData:
    packs = data.corpus.stream
    log.info(
        f"packs: {packs.per_epoch:,} of {packs.size} tokens, {packs.fill:.1%} full; "
        f"evaluating on {described(len(data.prompts), data.later_turns)}"
    )
    if cut := int((packs.lengths == packs.size).sum()) * (data.encoder.max_length > packs.size):
        log.warning("%d chats were cut at data.pack_tokens=%d", cut, packs.size)
    if not data.prompts:
        log.warning("with no prompts to evaluate on, the export is the last drafter, not the best")
    return data


def _tokenize(
    job: Job, written: Written, resumed: CheckpointRecord | None, session: Session
) -> TrainingData:
    request, asked, folder, cluster = written.request, job.config.data, job.folder, session.cluster
    grown_at = written.grown_at
    held_out = read_held_out(folder.config) if resumed else None
    if held_out == 0 and asked.eval_prompts and not asked.eval_path:
        raise UserError(
            f"The run {folder.path} has trained on all of its data, so none is held out. Keep "
            "data.eval_path, or name another --out."
        )
    same = resumed if resumed and resumed.step > (-1 if grown_at is None else grown_at) else None
    encoder, fingerprint = tokenizing(request, job.info, same.data if same else None)
    if cluster.is_leader:
        store = open_store(
            folder.tokens, fingerprint, request.data, encoder, asked.max_skipped, bool(resumed)
        )
        request.keep_rows()
    cluster.barrier()
    if not cluster.is_leader:
        store = TokenStore(folder.tokens)
        if encoder.vision:
            encoder.vision.shelf.mount(folder.tokens)

    pack_tokens, fit = job.info.lengths(asked).pack_tokens, job.decisions.fit
    most_prompts = fit.eval_prompts if fit else None
    given, seed = request.eval_data, job.config.train.seed
    count = prompts_to_take(asked, store, most_prompts)
    turns = read_turns(given, count, encoder.first_prompt, not store.is_current) if given else []
    groups = [groups_of_turn(turn, encoder) for turn in turns]
    kept_out = resumed.kept_out if resumed else sorted(set[int]().union(*groups))
    corpus = Corpus(store, asked, pack_tokens, seed, held_out, most_prompts, kept_out, job.reach)
    if written.paused:  # later chats may open with any of them
        corpus.kept_out = kept_out
    if same and store.rules > (same.data_rules or store.rules):
        _check_rebuilt(job, same, digest(corpus.held_out, asked.eval_tokens))
    prompts, later_turns = corpus.held_out, corpus.later_turns
    if given:
        turns = _unseen(turns, groups, corpus, later_groups(folder.tokens) if resumed else [])
        prompts, later_turns = [x.prompt for x in turns], sum(x.is_later for x in turns)
    evaluation = digest(prompts, asked.eval_tokens)
    return TrainingData(encoder, corpus, corpus.stream, prompts, later_turns, evaluation)


def tokenizing(
    request: RunRequest, info: TargetInfo, trained_on: str | None
) -> tuple[Encoder, str]:
    """The run's encoder, and the fingerprint of its token store, which a resumed run must keep."""
    asked, data = request.config.data, request.data
    max_length, safe = info.lengths(asked).max_length, info.longest_document
    if max_length > safe:
        problem = (
            f"with its kind of RoPE, a document of over {safe} tokens changes the features of "
            "all others in its pack"
        )
        if not request.folder.has_checkpoint():
            raise UserError(f"data.max_length={max_length}: {problem}. Set data.max_length={safe}.")
        log.warning("%s. A new run would not have that fault", problem)
    encoder = info.encoder(asked, max_length)
    fingerprint = fingerprint_of(data, encoder)
    if trained_on in (None, fingerprint):
        return encoder, fingerprint
    if trained_on and has_former_fingerprint(trained_on, data, encoder, info):
        return encoder, trained_on
    raise UserError(
        f"The run {request.folder.path} was trained on other data than data.path={data}, or with "
        "another tokenizer or template. Name another --out; drafter.init_from can build on it."
    )


def _unseen(
    turns: list[Turn[list[int]]], groups: list[set[int]], corpus: Corpus, later: list[int]
) -> list[Turn[list[int]]]:
    """Only a run that has begun with other prompts can have trained on these."""
    if found := np.isin(np.array(corpus.kept_out, np.uint64), corpus.store.groups).sum():
        log.info(f"data: chats with {found} prompts of data.eval_path are left out")
    trained = corpus.trained_groups().union(later) if turns else set()
    unseen = [turn for turn, own in zip(turns, groups, strict=True) if not own & trained]
    if seen := len(turns) - len(unseen):
        log.warning(f"{seen} prompts of data.eval_path have been trained on, and are not evaluated")
    return unseen


def _check_rebuilt(job: Job, resumed: CheckpointRecord, held_out: str) -> None:
    """The run has lost its token store, and later rules have built another."""
    had_own_prompts = job.earlier and job.earlier.data.eval_path
    if not had_own_prompts and resumed.evaluation not in (None, held_out):
        raise UserError(
            f"The token store of {job.folder.path} was rebuilt by this release's rules, which hold "
            "out other rows than the run did. Restore it, or name another --out with "
            "drafter.init_from."
        )
    log.warning(
        "the data was tokenized again, so rows that an earlier release misread have changed"
    )
