"""Building the token store from a dataset."""

import collections
from collections.abc import Collection
from pathlib import Path
from typing import Any

from dflash_jax import migrations
from dflash_jax.data import store
from dflash_jax.data.chats import report_unused
from dflash_jax.data.encoder import Encoder
from dflash_jax.data.images.tokens import IMAGES_FILE, write_images
from dflash_jax.data.sources import Dataset
from dflash_jax.data.store import COUNTS, TokenStore
from dflash_jax.data.tally import Skipped
from dflash_jax.data.workers import encode_rows
from dflash_jax.errors import UserError
from dflash_jax.files import digest, recover_folder, replacing_files, write_json
from dflash_jax.frontend import progress
from dflash_jax.logs import log

RULES = 4  # raised whenever the same rows may give other tokens


def fingerprint_of(
    data: Dataset, encoder: Encoder, stop_tokens: Collection[int] | None = None
) -> str:
    """A digest of all that the user decides of the tokens. `stop_tokens` replace the encoder's."""
    identity = encoder.identity(encoder.stop_tokens if stop_tokens is None else stop_tokens)
    columns = [data.columns] if data.columns else []
    images = [data.images_hash(), data.fetch_images] if encoder.vision and not data.is_final else []
    return digest(data.content_hash(), identity, encoder.max_length, *columns, *images)


def open_store(
    folder: Path,
    fingerprint: str,
    data: Dataset,
    encoder: Encoder,
    max_skipped: float,
    trained_on: bool = False,
) -> TokenStore:
    """The store in `folder`, built first unless it holds these very rows.

    A store that was built by earlier rules is kept only if a run has been `trained_on` it.
    """
    recover_folder(folder)
    record = store.read_record(folder) if (folder / "store.json").exists() else {}
    current = trained_on or record.get("rules") == RULES
    if not (current and record.get("fingerprint") == fingerprint):
        with replacing_files(folder) as partial:
            fields = {"fingerprint": fingerprint, "rules": RULES}
            fields |= _tokenize(partial, data, encoder, max_skipped)
            fields["checksums"] = store.checksums(partial)
            write_json(
                partial / "store.json", {"format_version": migrations.FORMAT_VERSION, **fields}
            )
    opened = TokenStore(folder)
    if encoder.vision:
        encoder.vision.shelf.mount(folder)
    summary = opened.summary
    log.info(
        "data: {kept:,} of {rows:,} rows, {tokens:,} tokens, {supervised_tokens:,} "
        "supervised".format_map(summary)
    )
    Skipped(collections.Counter(summary["skipped"])).report()
    report_unused(opened.unused_columns)
    if cut := summary["truncated"]:
        log.warning("%d chats were cut at data.max_length=%d", cut, encoder.max_length)
    return opened


def _tokenize(folder: Path, data: Dataset, encoder: Encoder, max_skipped: float) -> dict[str, Any]:
    counts, skipped, sources = dict.fromkeys(COUNTS, 0), Skipped(), [0] * len(data.sources)
    unused, retokenized, images = set[str](), 0, set[int]()
    with store.writing(folder) as write, progress("Tokenizing", data.size) as advance:
        for part in encode_rows(data.rows(advance), encoder, data.forms()):
            unused |= part.unused_columns
            retokenized += part.retokenized
            write(part.tokens, part.supervised, part.documents)
            if new := {name: x for name, x in part.images.items() if name not in images}:
                images |= new.keys()
                with (folder / IMAGES_FILE).open("ab") as file:
                    write_images(file, new)
            sources[part.source] += len(part.documents)
            kept, supervised = part.rows - len(part.skipped), int(part.supervised.sum())
            more = part.rows, kept, len(part.tokens), supervised, part.truncated
            counts = {name: counts[name] + n for name, n in zip(COUNTS, more, strict=True)}
            for place, bad in part.skipped:
                skipped.add(place, bad)
    if retokenized:
        log.warning(
            f"{retokenized:,} answers were written under another tokenizer, template or history, "
            "so their text is trained on in place of their tokens"
        )
    if not counts["kept"]:
        report_unused(unused)
        raise _nothing_to_learn(data, skipped)
    skipped.check(counts["rows"], data, max_skipped)
    summary = {**counts, "skipped": dict(skipped.counts)}
    return {"summary": summary, "sources": sources, "unused_columns": sorted(unused)}


def _nothing_to_learn(data: Dataset, skipped: Skipped) -> UserError:
    advice = 'A row is {"messages": [...]} with an assistant turn, or another form in docs/data.md.'
    if [reason for reason, _ in skipped.counts.most_common(1)] == ["no_answer"]:
        advice = "`dflash-jax generate`, or `train` with data.answers=target, has them answered."
    if [reason for reason, _ in skipped.counts.most_common(1)] == ["unknown_form"]:
        advice += " A table needs a header, and data.columns can name other columns."
    if [reason for reason, _ in skipped.counts.most_common(1)] == ["round_trip"]:
        advice = "Have the answers written in process, or by a server that returns token ids."
    return UserError(f"{data} has no supervised token ({str(skipped) or 'it is empty'}). {advice}")
