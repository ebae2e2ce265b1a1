"""Building the token store from a dataset, and reading prompts or a sample from one."""

import collections
import contextlib
from pathlib import Path
from typing import Any

from dflash_jax.data import store
from dflash_jax.data.chats import example_of
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.rows import BadRow
from dflash_jax.data.sources import Dataset
from dflash_jax.data.store import COUNTS, TokenStore
from dflash_jax.data.tally import Skipped
from dflash_jax.data.workers import encode_rows
from dflash_jax.errors import UserError
from dflash_jax.files import digest, read_json, recover_folder, replacing_folder, write_json
from dflash_jax.frontend import progress
from dflash_jax.logs import log


def fingerprint_of(data: Dataset, encoder: Encoder) -> str:
    return digest(data.content_hash(), encoder.identity(), encoder.max_length)


def open_store(
    folder: Path, fingerprint: str, data: Dataset, encoder: Encoder, max_skipped: float
) -> TokenStore:
    """The store in `folder`, built first unless it holds these very rows."""
    recover_folder(folder)
    record = folder / "store.json"
    if not record.exists() or read_json(record).get("fingerprint") != fingerprint:
        with replacing_folder(folder) as partial:
            fields = {"fingerprint": fingerprint, **_tokenize(partial, data, encoder, max_skipped)}
            fields["checksums"] = store.checksums(partial)
            write_json(partial / "store.json", {"format_version": store.FORMAT_VERSION, **fields})
    opened = TokenStore(folder)
    summary = opened.summary
    log.info(
        "data: {kept:,} of {rows:,} rows, {tokens:,} tokens, {supervised_tokens:,} "
        "supervised".format_map(summary)
    )
    Skipped(collections.Counter(summary["skipped"])).report()
    if cut := summary["truncated"]:
        log.warning("%d chats were cut at data.max_length=%d", cut, encoder.max_length)
    return opened


def _tokenize(folder: Path, data: Dataset, encoder: Encoder, max_skipped: float) -> dict[str, Any]:
    counts, skipped, sources = dict.fromkeys(COUNTS, 0), Skipped(), [0] * len(data.sources)
    with store.writing(folder) as write, progress("Tokenizing", data.size) as advance:
        for part in encode_rows(data.rows(advance), encoder):
            write(part.tokens, part.supervised, part.documents)
            sources[part.source] += len(part.documents)
            kept, supervised = part.rows - len(part.skipped), int(part.supervised.sum())
            more = part.rows, kept, len(part.tokens), supervised, part.truncated
            counts = {name: counts[name] + n for name, n in zip(COUNTS, more, strict=True)}
            for place, bad in part.skipped:
                skipped.add(place, bad)
    if not counts["kept"]:
        raise _nothing_to_learn(data, skipped)
    skipped.check(counts["rows"], data, max_skipped)
    return {"summary": {**counts, "skipped": dict(skipped.counts)}, "sources": sources}


def _nothing_to_learn(data: Dataset, skipped: Skipped) -> UserError:
    advice = 'A row is {"messages": [...]} with an assistant turn, or another form in docs/data.md.'
    if [reason for reason, _ in skipped.counts.most_common(1)] == ["no_answer"]:
        advice = "For bare prompts, `dflash-jax generate` has the target write the answers."
    return UserError(f"{data} has no supervised token ({str(skipped) or 'it is empty'}). {advice}")


def read_prompts(data: Dataset, encoder: Encoder, count: int | None) -> list[list[int]]:
    """The opening prompts of the first `count` usable rows, or of all."""
    prompts: list[list[int]] = []
    skipped = Skipped()
    with contextlib.closing(data.rows()) as rows:  # type: ignore[type-var]
        for _, row in rows:
            if len(prompts) == count:
                break
            try:
                prompts.append(encoder.first_prompt(example_of(row.parse())))
            except BadRow as bad:
                skipped.add(row.place, bad)
    skipped.report()
    if count != 0 and not prompts:
        raise UserError(f'{data} has no usable prompt. A row is {{"prompt": "..."}}, or a chat.')
    return prompts
