#!/usr/bin/env bash
# The recipes of docs/hosts.md whose hosts cannot share the tests' environment: optimum, fastembed
# and lm-evaluation-harness beside the wheel in dist/, and transformers.js in Chromium.
source "$(dirname "$0")/../common.sh"
need npm chromium
export ONNXQ_HOSTS="$ONNXQ_BUILD/hosts"
tests=tests/hosts/outside
venv="$ONNXQ_HOSTS/venv"
wheel="$(echo "$PWD"/dist/onnxq-*.whl)"

packages_of() { "$1" -c 'import sysconfig; print(sysconfig.get_path("purelib"))'; }
install() { quietly python -m pip --python "$venv/bin/python" install --no-compile "$@"; }

# optimum needs torch. It gets links to the first environment's, and a pin that keeps pip to it.
python -m venv --without-pip "$venv"
ln -sf "$(packages_of python)"/{torch,torch-*.dist-info,torchgen,functorch} \
  "$(packages_of "$venv/bin/python")"
torch="$(python -c 'import importlib.metadata as m; print(m.version("torch"))')"

cp "$tests/package.json" "$ONNXQ_HOSTS"
# The install scripts and optional packages are for Node, and not for a browser.
quietly npm install --prefix "$ONNXQ_HOSTS" --ignore-scripts --omit=optional --no-audit --no-fund &
install "${wheel}[cpu]" "torch==$torch" --requirement "$tests/requirements.txt"
install --force-reinstall --no-deps "$wheel" # an earlier run's has the same version
wait $!

OMP_NUM_THREADS=1 python -m pytest -q "$tests"
