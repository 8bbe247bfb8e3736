#!/usr/bin/env bash
# The archive in dist/, and the examples of docs/library.md in C, C++ and JavaScript.
source "$(dirname "$0")/../common.sh"
need micromamba npm cmake
archive="$ONNXQ_BUILD/archive"
rm -rf "$archive" && mkdir "$archive"
tar -xzf dist/libonnxq-*.tar.gz -C "$archive" --strip-components=1

export ONNXQ_LIBRARY="$archive/lib/libonnxq.so"
export ONNXRUNTIME_ROOT="$ONNXQ_BUILD/onnxruntime-cpp"
export NODE_PATH="$ONNXQ_BUILD/node/node_modules"
from_conda_forge "$ONNXRUNTIME_ROOT" 'onnxruntime-cpp=*=*cpu*'
# Its install script would only download the CUDA provider.
quietly npm install --prefix "$ONNXQ_BUILD/node" --ignore-scripts --no-audit --no-fund onnxruntime-node
python -m pytest -q tests/native/test_examples.py

# The oldest glibc that the archive promises loads it, with every symbol bound, and runs a kernel.
compiler="$ONNXQ_BUILD/wheel/compiler" target="$(uname -m)-conda-linux-gnu"
old_libraries="$compiler/$target/sysroot/lib64"
"$compiler/bin/$target-gcc" tests/released/caller.c -I"$archive/include" \
  -L"$archive/lib" -lonnxq -o "$archive/caller"
LD_BIND_NOW=1 "$old_libraries/ld-2.28.so" --library-path "$old_libraries:$archive/lib" \
  "$archive/caller" > "$archive/old.txt"
LD_LIBRARY_PATH="$archive/lib" "$archive/caller" | diff - "$archive/old.txt"
echo "The library gives the same results on glibc 2.28."
