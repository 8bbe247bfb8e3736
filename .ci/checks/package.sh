#!/usr/bin/env bash
# The wheel in dist/ works outside the checkout, with no compiler on the path and no torch: first on
# the oldest Python and packages that it allows, and then on new ones, with onnxruntime-gpu.
source "$(dirname "$0")/../common.sh"
need micromamba git
wheel="$(echo "$PWD"/dist/onnxq-*.whl)"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT
unset ONNXQ_LIBRARY PYTHONPATH

megabytes="$(du -m "$wheel" | cut -f1)"
echo "$(basename "$wheel"): $megabytes MB"
test "$megabytes" -lt 100 # the most that PyPI takes

# holds_tracked FOLDER PATH...: fails, and names them, if FOLDER lacks files that git has there.
holds_tracked() {
  git ls-files -z -- "${@:2}" | (cd "$1" && xargs -0 ls > /dev/null)
}
python -m zipfile --extract "$wheel" "$work/wheel"
holds_tracked "$work/wheel" onnxq
quietly python -m build --sdist --no-isolation --outdir "$work"
mkdir "$work/sdist"
tar -xzf "$work"/onnxq-*.tar.gz -C "$work/sdist" --strip-components=1
holds_tracked "$work/sdist" onnxq custom_ops pyproject.toml README.md

quietly python -m models.export "$work/tiny"
cp demo/text.txt "$work"
cd "$work"

alone() { PATH="$bin" CUDA_VISIBLE_DEVICES="" "$@"; }
install() { quietly alone pip install --no-compile --only-binary :all: "$@"; }

# run_commands PYTHON_VERSION PIP_ARGUMENT...
run_commands() {
  local interpreter="$ONNXQ_BUILD/python-$1"
  bin="$work/venv-$1/bin"
  from_conda_forge "$interpreter" "python=$1"
  "$interpreter/bin/python" -m venv "$bin/.."
  install "${@:2}"

  alone onnxq doctor | tee report
  grep -q "cpu session" report
  quietly alone onnxq sites tiny
  quietly alone onnxq rewrite tiny -o "int4-$1/model.onnx" --calibration text.txt
  quietly alone onnxq compare tiny "int4-$1" --text text.txt --windows 2 --max-kl 0.1 --html report.html
  quietly alone onnxq generate "int4-$1" "Once" --max-new-tokens 4
  quietly alone onnxq chat "int4-$1" --max-new-tokens 4 <<< Once
  quietly alone onnxq bench "int4-$1" --rounds 1 --prompt-tokens 8 --new-tokens 2
}

# Each "name>=1.2" among the wheel's requirements becomes "name==1.2".
sed -nE 's/^Requires-Dist: ([a-z0-9_-]+)[^;]*>=([0-9.]+).*/\1==\2/p' wheel/*.dist-info/METADATA > oldest.txt
run_commands 3.11 "${wheel}[cpu]" --constraint oldest.txt
install onnxruntime==1.20.1 # the library itself goes back this far
quietly alone onnxq doctor

run_commands 3.14 "$wheel" onnxruntime-gpu
grep -q CUDAExecutionProvider report
