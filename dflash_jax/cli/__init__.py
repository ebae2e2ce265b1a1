"""The command line: flags in, text out. Signals and exit statuses are handled only here."""

from dflash_jax.cli.commands import app, train_app

__all__ = ["app", "train_app"]
