#!/usr/bin/env bash
# Installs what is missing and runs the tests. Arguments go to pytest; --gpu runs the GPU's tests.
set -euo pipefail
cd "$(dirname "$0")/.."
scripts/setup.sh --dev
exec .venv/bin/python -m pytest --numprocesses 2 --dist loadfile "$@"
