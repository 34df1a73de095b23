#!/usr/bin/env bash
# Install haltwise, without extras, into an empty environment outside the checkout, and use it there.
# Then the same for haltwise-serve.
# tools/check_package.sh wheel|git
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
work=$(mktemp -d)
trap 'rm -rf "$work"' EXIT
cd "$work"

"${PYTHON:-python3}" -m venv env
export PATH="$work/env/bin:$PATH"
unset PYTHONPATH
case "${1:-wheel}" in
  wheel) pip wheel --quiet --no-deps --wheel-dir dist "$checkout" && package=$(echo dist/haltwise-*.whl) ;;
  git) package="git+file://$checkout" ;;
  *) echo "Expected wheel or git, but got $1." >&2 && exit 2 ;;
esac
pip install --quiet --constraint "$checkout/constraints.txt" "$package"

python - <<'PYTHON'
from importlib.resources import files

import numpy as np
from PIL import Image

assert files("haltwise").joinpath("py.typed").is_file()
chance = np.random.default_rng(0)
matrix, x = chance.normal(size=(30, 50)), chance.normal(size=(600, 50)) * (chance.random((600, 50)) < 0.1)
np.savez("problem.npz", A=matrix, x=x, b=x @ matrix.T)
Image.fromarray(chance.normal(128, 25, (64, 64)).clip(0, 255).astype(np.uint8)).save("noisy.png")
PYTHON

haltwise --version
haltwise demo --out demo
haltwise predict demo noisy.png --out answers.csv
haltwise fit vamp problem.npz --epochs 1 --out run
haltwise predict run problem.npz --out x.npy
haltwise predict denoiser noisy.png --out clean.png
haltwise export demo --onnx demo.onnx

python - <<'PYTHON'
from pathlib import Path

import numpy as np
from PIL import Image

x = np.load("problem.npz")["x"]
assert np.square(np.load("x.npy") - x).sum() < 0.1 * np.square(x).sum()
assert np.std(Image.open("clean.png")) < 8
assert Path("answers.csv").read_text().startswith("file,prediction")
assert all("Should I ship this?" in Path(run, "report.html").read_text() for run in ("demo", "run"))
assert Path("demo.onnx").is_file()
PYTHON

# The second distribution, in an environment with no torch, on a file that the last release exported.
"${PYTHON:-python3}" -m venv serving
[[ $package == git+* ]] && package="$package#subdirectory=serve" || package="$checkout/serve"
serving/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$package"
echo "my card is lost" > texts.txt
file="$checkout/tests/saved/exported-79faab7/texts.onnx"
serving/bin/haltwise --version
serving/bin/haltwise predict "$file" texts.txt | grep -q "^my card is lost,cards"
(serving/bin/haltwise demo || true) 2>&1 | grep -q "which haltwise-serve leaves out"
serving/bin/python -c "import haltwise.server.app, importlib.util; assert not importlib.util.find_spec('torch')"
echo "The packages work."
