#!/usr/bin/env bash
# The library from C++, and our ABI header, against conda-forge's ONNX Runtime.
# Needs micromamba, or ONNXRUNTIME_ROOT set to any prefix with ONNX Runtime's headers and library.
set -euo pipefail
cd "$(dirname "$0")/.."

if [ -z "${ONNXRUNTIME_ROOT:-}" ]; then
  export ONNXRUNTIME_ROOT="${ONNXQ_BUILD:-$PWD/build}/onnxruntime-cpp"
  [ -d "$ONNXRUNTIME_ROOT/include" ] ||
    micromamba create -qy -p "$ONNXRUNTIME_ROOT" -c conda-forge 'onnxruntime-cpp=*=*cpu*'
fi
python -m pytest -q tests/native/test_examples.py -k 'cpp or abi'
