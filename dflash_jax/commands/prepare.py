"""Building a run's token store ahead of training, and showing what would be trained on."""

import dataclasses
from typing import NamedTuple, TypedDict, cast

import numpy as np

from dflash_jax.data.encoder import Encoder
from dflash_jax.data.prepare import open_store
from dflash_jax.data.store import TokenStore
from dflash_jax.run.request import RunRequest
from dflash_jax.run.stages.settle import sample_of, with_lengths
from dflash_jax.run.stages.tokens import tokenizing
from dflash_jax.target.info import target_of


class RowCounts(TypedDict):
    rows: int
    kept: int
    tokens: int
    supervised_tokens: int
    truncated: int
    skipped: dict[str, int]  # by reason


class Document(NamedTuple):
    tokens: int
    pieces: list[tuple[str, bool]]  # its text, each stretch with whether it is supervised


@dataclasses.dataclass(frozen=True)
class PreparedData:
    """Tokenized data.

    Attributes:
        counts: what `prepare --json` prints.
        documents: the first few, as many as were asked for.
    """

    counts: RowCounts
    documents: list[Document]


def prepare(request: RunRequest, show: int) -> PreparedData:
    info, folder = target_of(request.config.target), request.folder
    if not folder.has_checkpoint():
        request = with_lengths(request, sample_of(request, info), info)
    config = request.config
    trained = folder.has_checkpoint() and folder.tokens.exists()
    trained_on = TokenStore(folder.tokens).fingerprint if trained else None
    encoder, fingerprint = tokenizing(request, info, trained_on)
    with folder.locked():
        store = open_store(
            folder.tokens, fingerprint, request.data, encoder, config.data.max_skipped, trained
        )
    shown = [_document(store, n, encoder) for n in range(min(show, len(store.lengths)))]
    return PreparedData(cast(RowCounts, store.summary), shown)


def _document(store: TokenStore, number: int, encoder: Encoder) -> Document:
    tokens, supervised = store.document(number)
    ends = [*(np.flatnonzero(np.diff(supervised)) + 1), len(tokens)]
    texts, flags = encoder.pieces(tokens.tolist(), ends), supervised[[0, *ends[:-1]]].tolist()
    return Document(len(tokens), list(zip(texts, flags, strict=True)))
