#!/usr/bin/env bash
# An sdist builds a wheel, which works outside the checkout with no torch: on the oldest ONNX
# Runtime that we support, and the newest of all else, which transformers holds back in the tests.
# Then this environment's library, with its CUDA kernels if it has them, loads under the real
# onnxruntime-gpu wheel.
set -euo pipefail
cd "$(dirname "$0")/.."
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
library="$(python -c 'import onnxq; print(onnxq.library_path())')"
unset ONNXQ_LIBRARY PYTHONPATH

ONNXQ_CUDA=OFF python -m build --outdir "$work" -Ccmake.define.ONNXQ_WERROR=ON &> "$work/log" ||
  { cat "$work/log"; exit 1; }
python -m venv --without-pip "$work/venv"
pip() { python -m pip --quiet --python "$work/venv/bin/python" "$@"; }
python -m models.export "$work/tiny"
cp demo/text.txt "$work"
cd "$work"

pip install --no-compile onnxq-*.whl onnxruntime==1.20.1
test -f venv/lib/*/site-packages/onnxq/include/onnxq.h
venv/bin/onnxq doctor | tee report
grep -q "cpu session" report
venv/bin/onnxq sites tiny > /dev/null
venv/bin/onnxq rewrite tiny -o int4/model.onnx --calibration text.txt
venv/bin/onnxq compare tiny int4 --text text.txt --windows 2 --max-kl 0.1 --html report.html
venv/bin/onnxq generate int4 "Once" --max-new-tokens 4
venv/bin/onnxq bench int4 --rounds 1 --prompt-tokens 8 --new-tokens 2

pip uninstall --yes onnxruntime
pip install --no-compile onnxruntime-gpu
CUDA_VISIBLE_DEVICES="" ONNXQ_LIBRARY="$library" venv/bin/onnxq doctor | tee report
grep -q "CUDAExecutionProvider" report
grep -q "cpu session" report
