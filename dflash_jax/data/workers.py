"""Tokenizing rows on all cores, in order, with a bounded number under way."""

import collections
import concurrent.futures
import os
import pickle
import signal
import tempfile
import threading
import time
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path
from typing import NamedTuple

import loky
import numpy as np

from dflash_jax.data import store
from dflash_jax.data.chats import Forms
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.images.tokens import ImageShelf
from dflash_jax.data.rows import BadRow, Row
from dflash_jax.errors import UserError

PARALLEL_FROM = 1 << 23  # characters; starting the workers takes a few seconds
_BATCH = 1 << 18
_IMAGE_WORK = 1 << 14  # characters that take as long as a row's images

Batch = tuple[int, list[Row]]  # rows of one source, and its number


class Encoded(NamedTuple):
    source: int
    rows: int
    truncated: int
    retokenized: int
    skipped: list[tuple[str, BadRow]]
    unused_columns: set[str]
    tokens: np.ndarray
    supervised: np.ndarray
    documents: np.ndarray  # as the store lists them
    images: dict[int, bytes]  # by name


def encode_rows(
    rows: Iterable[tuple[int, Row]], encoder: Encoder, forms: Forms
) -> Generator[Encoded, None, None]:
    per_row = _IMAGE_WORK * bool(encoder.vision)
    batches, workers = _batches(rows, _BATCH / max(per_row, 1)), len(os.sched_getaffinity(0))
    first, size = [], 0
    for batch in batches:
        first.append(batch)
        if (size := size + sum(len(row.text) + per_row for row in batch[1])) >= PARALLEL_FROM:
            break
    everything = (batch for part in (first, batches) for batch in part)
    if size < PARALLEL_FROM or workers == 1:
        yield from (_encode(batch, encoder, forms) for batch in everything)
        return

    # As arguments, they would be sent to each worker in turn, and its start waited for.
    tools = tempfile.NamedTemporaryFile()  # noqa: SIM115 (closed with the pool)
    pickle.dump((encoder, forms), tools)
    tools.flush()
    # loky neither forks, which CUDA's threads would not survive, nor runs the caller's script.
    pool = loky.ProcessPoolExecutor(
        workers,
        initializer=_start_worker,
        initargs=(tools.name, os.getpid()),
        env={"TOKENIZERS_PARALLELISM": "false"},
    )
    waiting: collections.deque[concurrent.futures.Future[Encoded]] = collections.deque()
    try:
        for batch in everything:
            waiting.append(pool.submit(_encode_in_worker, batch))
            if len(waiting) > 4 * workers:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
    except concurrent.futures.BrokenExecutor:
        raise UserError(
            "A tokenizing process died, perhaps for want of memory. `taskset` limits their number."
        ) from None
    finally:
        pool.shutdown(kill_workers=True)
        tools.close()


def _batches(rows: Iterable[tuple[int, Row]], most_rows: float) -> Iterator[Batch]:
    batch: list[Row] = []
    current = size = 0
    for source, row in rows:
        if batch and (source != current or size >= _BATCH or len(batch) >= most_rows):
            yield current, batch
            batch, size = [], 0
        batch.append(row)
        current, size = source, size + len(row.text)
    if batch:
        yield current, batch


def _encode(batch: Batch, encoder: Encoder, forms: Forms) -> Encoded:
    source, rows = batch
    tokens, supervised, listed = [np.zeros(0, "<i4")], [np.zeros(0, bool)], []
    skipped, truncated, before = [], 0, encoder.retokenized
    for row in rows:
        try:
            documents, cut = encoder.documents(example := forms.read(row))
            group = encoder.group(example, documents[0])
        except BadRow as bad:
            skipped.append((row.place, bad))
            continue
        truncated += cut
        for ids, mask in documents:
            tokens.append(ids)
            supervised.append(mask)
            listed.append((len(ids), group))
    return Encoded(
        source=source,
        rows=len(rows),
        truncated=truncated,
        retokenized=encoder.retokenized - before,
        skipped=skipped,
        unused_columns=forms.unused,
        tokens=np.concatenate(tokens),
        supervised=np.concatenate(supervised),
        documents=np.array(listed, store.DOCUMENT),
        images=encoder.vision.shelf.take_new() if encoder.vision else {},
    )


_worker_tools: tuple[Encoder, Forms]


def _start_worker(tools: str, parent: int) -> None:
    global _worker_tools
    os.nice(10)  # all else waits for the parent
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is the parent's to act on
    threading.Thread(target=_leave_with, args=[parent], daemon=True).start()
    _worker_tools = pickle.loads(Path(tools).read_bytes())


def _leave_with(parent: int) -> None:
    """A worker whose parent was killed would wait for ever to hand in its result."""
    while os.getppid() == parent:
        time.sleep(1)
    os._exit(1)


def _encode_in_worker(batch: Batch) -> Encoded:
    encoder, forms = _worker_tools
    if encoder.vision:
        encoder.vision.shelf = ImageShelf()  # the parent keeps the images
    return _encode(batch, encoder, forms)
