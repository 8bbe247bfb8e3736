#!/usr/bin/env bash
# The CPU library's tests, malformed nodes among them, under AddressSanitizer and UBSan.
source "$(dirname "$0")/../common.sh"
need cmake
quietly cmake -S custom_ops -B "$ONNXQ_BUILD/sanitized" -DONNXQ_CUDA=OFF -DONNXQ_SANITIZE=ON
quietly cmake --build "$ONNXQ_BUILD/sanitized" --parallel 2

export ONNXQ_LIBRARY="$ONNXQ_BUILD/sanitized/libonnxq.so"
export ASAN_OPTIONS=detect_leaks=0 # Python does not free everything at exit
# Python is not instrumented, so the runtimes go in first; C++'s lets exceptions be intercepted.
preload="$(c++ -print-file-name=libasan.so) $(c++ -print-file-name=libstdc++.so)"
sanitized() { LD_PRELOAD="$preload" python "$@"; }

# Capturing at the file descriptor would lose a sanitizer's report. ONNX Runtime also logs each
# refusal that the tests provoke, which would bury it.
sanitized -m pytest -q --capture=sys tests/diagnosis/test_cases.py tests/diagnosis/test_malformed.py \
  tests/decoding/test_chains.py \
  2> >(grep -v 'E:onnxruntime' >&2)
ONNXQ_ISA=portable sanitized -m onnxq doctor
