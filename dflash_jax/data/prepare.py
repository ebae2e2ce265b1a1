"""Building the token store from a file of chats, and accounting for every row."""

import collections
import contextlib
import itertools
from pathlib import Path
from typing import Any

import numpy as np

from dflash_jax.console import log, progress
from dflash_jax.data import store
from dflash_jax.data.chats import messages_of
from dflash_jax.data.rows import BadRow, content_hash, read_rows
from dflash_jax.data.store import TokenStore
from dflash_jax.data.template import ChatEncoder
from dflash_jax.errors import UserError
from dflash_jax.files import digest, read_json, recover_folder, replacing_folder, write_json

_SHOWN = 5
_ALWAYS_TOLERATED = 10


def fingerprint_of(path: Path, encoder: ChatEncoder, max_length: int) -> str:
    return digest(content_hash(path), encoder.identity(), max_length)


def open_store(
    folder: Path,
    fingerprint: str,
    path: Path,
    encoder: ChatEncoder,
    max_length: int,
    max_skipped: float,
) -> TokenStore:
    """The store in `folder`, built first unless it holds these very chats."""
    recover_folder(folder)
    record = folder / "store.json"
    if not record.exists() or read_json(record).get("fingerprint") != fingerprint:
        with replacing_folder(folder) as partial:
            summary = _tokenize(partial, path, encoder, max_length)
            _check(summary, path, max_skipped)
            fields = {"fingerprint": fingerprint, "summary": summary}
            write_json(partial / "store.json", {"format_version": store.FORMAT_VERSION, **fields})
    opened = TokenStore(folder)
    _report(opened.summary, max_length)
    return opened


def _tokenize(folder: Path, path: Path, encoder: ChatEncoder, max_length: int) -> dict[str, Any]:
    counts = dict.fromkeys(("rows", "kept", "tokens", "supervised_tokens", "truncated"), 0)
    skipped: collections.Counter[str] = collections.Counter()
    with store.writing(folder) as writer, progress("Tokenizing", path.stat().st_size) as advance:
        for row in read_rows(path):
            advance(len(row.text))
            counts["rows"] += 1
            try:
                documents, truncated = _documents(row.parse(), encoder, max_length)
            except BadRow as bad:
                skipped[bad.reason] += 1
                if skipped[bad.reason] <= _SHOWN:
                    log.warning("%s: skipped (%s): %s", row.place, bad.reason, bad.detail)
                continue
            counts["kept"] += 1
            counts["truncated"] += truncated
            for tokens, supervised in documents:
                writer.add(tokens, supervised, store.group_of(*documents[0]))
                counts["tokens"] += len(tokens)
                counts["supervised_tokens"] += int(supervised.sum())
    return {**counts, "skipped": dict(skipped)}


def _documents(
    row: Any, encoder: ChatEncoder, max_length: int
) -> tuple[list[tuple[np.ndarray, np.ndarray]], bool]:
    whole = encoder.documents(messages_of(row))
    truncated = any(len(document.tokens) > max_length for document in whole)
    cut = [(np.array(d.tokens[:max_length]), np.array(d.supervised[:max_length])) for d in whole]
    usable = [(tokens, mask) for tokens, mask in cut if (mask[1:] & mask[:-1]).any()]
    if not usable and truncated:
        raise BadRow("prompt_too_long", f"no answer starts within data.max_length={max_length}")
    if not usable:
        raise BadRow("no_answer", "no assistant turn with text, so no supervised token")
    return usable, truncated


def _reasons(summary: dict[str, Any]) -> str:
    return ", ".join(f"{count:,} {reason}" for reason, count in summary["skipped"].items())


def _check(summary: dict[str, Any], path: Path, max_skipped: float) -> None:
    rows, lost = summary["rows"], summary["rows"] - summary["kept"]
    if not summary["kept"]:
        raise UserError(
            f"{path} has no supervised token ({_reasons(summary) or 'it is empty'}). Each line "
            'must be {"messages": [...]} with an assistant turn.'
        )
    if lost > max(_ALWAYS_TOLERATED, max_skipped * rows):
        raise UserError(
            f"{lost:,} of the {rows:,} rows of {path} are unusable ({_reasons(summary)}). Mend "
            "them, or raise data.max_skipped."
        )


def _report(summary: dict[str, Any], max_length: int) -> None:
    log.info(
        "data: {kept:,} of {rows:,} rows, {tokens:,} tokens, {supervised_tokens:,} "
        "supervised".format_map(summary)
    )
    if summary["skipped"]:
        log.warning("skipped rows: %s", _reasons(summary))
    if summary["truncated"]:
        log.warning("%d chats were cut at data.max_length=%d", summary["truncated"], max_length)


def sample_documents(
    path: Path, encoder: ChatEncoder, max_length: int, rows: int = 500
) -> tuple[list[tuple[np.ndarray, np.ndarray]], float]:
    """The documents of some rows from all over the file, and the share of it that they are."""
    count = sum(1 for _ in read_rows(path))
    sample = list(itertools.islice(read_rows(path), 0, None, max(1, count // rows)))
    documents = []
    for row in sample:
        with contextlib.suppress(BadRow):
            documents += _documents(row.parse(), encoder, max_length)[0]
    if not documents:
        raise UserError(f"{path} has no supervised token in the {len(sample)} rows sampled.")
    return documents, len(sample) / count


def read_prompts(path: Path, encoder: ChatEncoder, count: int, max_length: int) -> list[list[int]]:
    """The opening prompts of the first `count` usable rows."""
    prompts: list[list[int]] = []
    for row in read_rows(path):
        if len(prompts) == count:
            break
        try:
            prompt = encoder.first_prompt(messages_of(row.parse()))
            if len(prompt) > max_length - 2:
                raise BadRow("prompt_too_long", f"it leaves no room within {max_length} tokens")
            prompts.append(prompt)
        except BadRow as bad:
            log.warning("%s: skipped (%s): %s", row.place, bad.reason, bad.detail)
    if count and not prompts:
        raise UserError(f'{path} has no usable prompt. Each line must be {{"messages": [...]}}.')
    return prompts
