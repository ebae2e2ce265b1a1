"""`python -m dflash_jax.train`, the same as `dflash-jax train`."""

from dflash_jax import cli

if __name__ == "__main__":
    app = cli.new_app()
    app.command(epilog=cli.KEYS_HELP)(cli.train)
    app(prog_name="python -m dflash_jax.train")
