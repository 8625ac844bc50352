#!/usr/bin/env bash
# Installs torchport as a user would, from a wheel and then from git, and runs the demo each time.
set -euo pipefail
root=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
bin=$scratch/env/bin

run_demo() (
    mkdir "$scratch/$1" && cd "$scratch/$1"
    "$bin/torchport" demo
    test -s torchport-demo/digits.onnx
    "$bin/python" - <<'PYTHON'
from importlib.resources import files
from importlib.util import find_spec

assert find_spec("tensorflow") is None
for package in ("torchport", "torchport_compat"):
    assert "site-packages" in str(files(package)), files(package)
    assert (files(package) / "py.typed").is_file()
PYTHON
)

"$root/.venv/bin/python" -m build --outdir "$scratch/dist" "$root" >/dev/null
"${PYTHON:-python3}" -m venv "$scratch/env"
"$bin/pip" install --quiet --constraint "$root/constraints.txt" "$scratch"/dist/*.whl
run_demo from-wheel

"$bin/pip" install --quiet --force-reinstall --no-deps "git+file://$root"
run_demo from-git
