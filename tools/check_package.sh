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

# The second distribution, in an environment with no torch.
"${PYTHON:-python3}" -m venv serving
if [[ $package == git+* ]]; then
  package="$package#subdirectory=serve"
else
  pip wheel --quiet --no-deps --wheel-dir dist "$checkout/serve"
  package=$(echo dist/haltwise_serve-*.whl)
fi
serving/bin/pip install --quiet --constraint "$checkout/constraints.txt" "$package"
echo "my card is lost" > texts.txt
serving/bin/haltwise --version
serving/bin/haltwise predict "$checkout/tests/saved/exported-79faab7/texts.onnx" texts.txt > released.csv
grep -q "^my card is lost,cards" released.csv
serving/bin/haltwise demo 2> refusal.txt || true
grep -q "which haltwise-serve leaves out" refusal.txt

# It serves the file that was just exported, and answers as the first distribution did.
PYTHONPATH="$checkout/tests" serving/bin/python - <<'PYTHON'
import csv, importlib.util, json, urllib.request
from pathlib import Path
from servers import serving

assert not importlib.util.find_spec("torch")
fetch = urllib.request.build_opener(urllib.request.ProxyHandler({})).open
with serving("demo.onnx") as server:
    answer = json.load(fetch(f"{server.url}/predict", Path("noisy.png").read_bytes(), 60))
    assert "/predict" in json.load(fetch(f"{server.url}/openapi.json", timeout=60))["paths"]
    server.terminate()
    server.wait(60)
[expected] = csv.DictReader(Path("answers.csv").read_text().splitlines())
assert (answer[0]["label"], server.returncode) == (expected["prediction"], 0), answer
PYTHON
echo "The packages work."
