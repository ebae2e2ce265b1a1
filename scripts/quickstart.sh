#!/usr/bin/env bash
# Installs what is missing and trains the quick start. Arguments go to the trainer.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
"$root/scripts/setup.sh"
exec "$root/.venv/bin/python" -m dflash_jax.train quickstart "$@"
