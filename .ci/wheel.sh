#!/usr/bin/env bash
# `make wheel`: a manylinux wheel in dist/, and an archive of its library and headers.
# conda-forge's compiler links against glibc 2.28 on any newer Linux, so no container is needed.
set -euo pipefail
cd "$(dirname "$0")/.."
build="${ONNXQ_BUILD:-$PWD/build}/wheel"
machine="$(uname -m)"
export ONNXQ_CUDA="${ONNXQ_CUDA:-ON}"
unset MAKEFLAGS

if [ ! -f "$build/tools.stamp" ]; then
  command -v micromamba > /dev/null || { echo "make wheel needs micromamba on the PATH" >&2; exit 2; }
  subdir="linux-${machine/x86_64/64}"
  rm -rf "$build"
  micromamba create -qy -p "$build/compiler" --override-channels -c conda-forge \
    "gxx_$subdir=12" "sysroot_$subdir=2.28" patchelf
  "${PYTHON:-python3}" -m venv "$build/venv"
  "$build/venv/bin/pip" install -q auditwheel build ninja scikit-build-core wheel
  touch "$build/tools.stamp"
fi
export PATH="$build/venv/bin:$build/compiler/bin:$PATH"
export CXX="$build/compiler/bin/$machine-conda-linux-gnu-g++"
export CUDAHOSTCXX="$CXX"

# Without build isolation the tools keep their paths, so a later run compiles only what changed.
# What the backend asks for (nvcc, and CMake, if the machine has none) is installed here instead.
PYTHONPATH=custom_ops/backend python -c \
  'import onnxq_build; print("scikit-build-core", *onnxq_build.get_requires_for_build_wheel(), sep="\n")' \
  > "$build/requirements.txt"
pip install -q -r "$build/requirements.txt"

rm -rf "$build"/{raw,unpacked,staged} && mkdir -p dist
# glibc 2.28's own libstdc++ is too old for this compiler. exports.map keeps our copy private.
python -m build --wheel --no-isolation --outdir "$build/raw" -Cbuild-dir="$build/cmake" \
  -Ccmake.define.ONNXQ_WERROR=ON -Ccmake.define.ONNXQ_CUDA="$ONNXQ_CUDA" \
  -Ccmake.define.CMAKE_SHARED_LINKER_FLAGS=-static-libstdc++ &> "$build/log" ||
  { cat "$build/log"; exit 1; }

wheel unpack --dest "$build/unpacked" "$build"/raw/*.whl > /dev/null
package="$(echo "$build"/unpacked/onnxq-*)"
patchelf --remove-rpath "$package/onnxq/lib/libonnxq.so" # the compiler adds its own folder
wheel pack --dest-dir "$build/raw" "$package" > /dev/null
rm -f dist/onnxq-*.whl dist/libonnxq-*.tar.gz
auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir dist "$build"/raw/*.whl

name="lib$(basename "$package")-linux-$machine"
mkdir "$build/staged"
cp -r "$package"/onnxq/{lib,include} "$build/staged"
tar -czf "dist/$name.tar.gz" -C "$build" --owner=0 --group=0 --transform "s/^staged/$name/" staged
ls -sh1 dist/*
