#!/usr/bin/env bash
# Makes .venv in the checkout and installs dflash_jax there, with the JAX that suits the GPU driver.
#   scripts/setup.sh          to train
#   scripts/setup.sh --dev    also the test tools, and the packages that tests compare against
# PYTHON names the interpreter. DFLASH_CUDA=12, 13 or none overrides what the driver says.
set -euo pipefail
cd "$(dirname "$0")/.."

cuda=${DFLASH_CUDA:-$(nvidia-smi 2>/dev/null | sed -n 's/.*CUDA.*Version: *\([0-9]*\).*/\1/p' | head -n 1 || true)}
case "${cuda:-none}" in
  none) extras="" ;;
  12) extras="cuda12" ;;
  1[3-9]) extras="cuda13" ;;
  *) echo "error: CUDA $cuda is not supported. Update the driver, or set DFLASH_CUDA=none." >&2; exit 1 ;;
esac

stamp=".venv/installed-$({ cat pyproject.toml scripts/setup.sh; echo "$extras"; } | cksum | cut -d' ' -f1)"
[ -e "$stamp${1:-}" ] && exit 0

if [ ! -x .venv/bin/pip ]; then
  for python in ${PYTHON:-python3 python3.12 python3.13 python3.11} ""; do
    [ -n "$python" ] || { echo "error: needs Python 3.11 or later. Set PYTHON to one." >&2; exit 1; }
    "$python" -c 'import sys; sys.exit(sys.version_info < (3, 11))' 2>/dev/null && break
  done
  "$python" -m venv .venv
fi

echo "Installing into .venv (CUDA: ${cuda:-none})"
# Without a GPU any torch will do, so take the one that the tests are run with.
[ -n "$extras" ] || .venv/bin/pip install --quiet "torch==2.13.0"
[ "${1:-}" != --dev ] || extras="dev${extras:+,$extras}"
.venv/bin/pip install --quiet --editable ".${extras:+[$extras]}"
if [ "${1:-}" = --dev ]; then
  # Only their models, losses and chat templates are used, so their own dependencies are left out.
  .venv/bin/pip install --quiet --no-deps dflash==0.1.0 specforge==0.2.0 speculators==0.9.0 trl==1.20.0
fi
touch "$stamp" "$stamp${1:-}"
