"""`dflash-jax prepare`: build a run's token store, and show what would be trained on."""

import contextlib
import tempfile
from typing import Any

import numpy as np

from dflash_jax import settings
from dflash_jax.console import show_marked
from dflash_jax.data.prepare import fingerprint_of, open_store
from dflash_jax.data.sources import find_data
from dflash_jax.data.store import TokenStore
from dflash_jax.errors import UserError
from dflash_jax.settings import Settings
from dflash_jax.training.folder import RunFolder


def prepare(given: Settings, show: int) -> dict[str, Any]:
    """The counts. Without `out` the store is thrown away."""
    with contextlib.ExitStack() as stack:
        folder = RunFolder(given.get("out") or stack.enter_context(tempfile.TemporaryDirectory()))
        folder.check_usable()
        config = folder.configure(given | {"out": str(folder.path)})
        settings.require(config)
        data = find_data("data.path", config.data.path, config.data.max_rows, config.train.seed)
        from dflash_jax.target.info import read_target
        from dflash_jax.training.corpus import encoder_for, lengths_for

        info = read_target(config.target.model, config.target.trust_remote_code)
        encoder = encoder_for(info, config.data.thinking, lengths_for(config.data, info)[1])
        fingerprint = fingerprint_of(data, encoder)
        stack.enter_context(folder.locked())
        if (
            folder.has_checkpoint()
            and folder.tokens.exists()
            and TokenStore(folder.tokens).fingerprint != fingerprint
        ):
            raise UserError(f"The run {folder.path} was trained on other data. Name another --out.")
        store = open_store(folder.tokens, fingerprint, data, encoder, config.data.max_skipped)
        for number in range(min(show, len(store.lengths))):
            tokens, supervised = store.document(number)
            cuts = [*(np.flatnonzero(np.diff(supervised)) + 1), len(tokens)]
            pieces = encoder.pieces(tokens.tolist(), cuts)
            show_marked(
                f"document {number + 1}, {len(tokens)} tokens",
                zip(pieces, supervised[[0, *cuts[:-1]]], strict=True),
            )
        return store.summary
