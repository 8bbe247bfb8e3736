#!/usr/bin/env bash
# `make wheel`: a manylinux wheel in dist/, and an archive of its library and headers.
# conda-forge's compiler links against glibc 2.28 on any newer Linux, so no container is needed.
source "$(dirname "$0")/common.sh"
work="$ONNXQ_BUILD/wheel"
machine="$(uname -m)"
subdir="linux-${machine/x86_64/64}"
export ONNXQ_CUDA="${ONNXQ_CUDA:-ON}"

if [ "$(uname -s)" != Linux ] || ! command -v micromamba > /dev/null; then
  echo "make wheel needs Linux and micromamba. 'pip wheel --no-deps .' builds for this machine only." >&2
  exit 2
fi
from_conda_forge "$work/compiler" "gxx_$subdir=12" "sysroot_$subdir=2.28" patchelf
[ -x "$work/venv/bin/pip" ] || "${PYTHON:-python3}" -m venv "$work/venv"
export PATH="$work/venv/bin:$work/compiler/bin:$PATH"
export CXX="$work/compiler/bin/$machine-conda-linux-gnu-g++"
export CUDAHOSTCXX="$CXX"

# Without build isolation the tools keep their paths, so a later run compiles only what changed.
# What the backend asks for (nvcc and CMake, if the machine has none) is installed here instead.
tools=(auditwheel build ninja scikit-build-core wheel)
quietly pip install "${tools[@]}"
wanted="$(PYTHONPATH=custom_ops/backend python -c \
  'import onnxq_build; print(*onnxq_build.get_requires_for_build_wheel(), sep="\n")')"
quietly pip install "${tools[@]}" --requirement <(echo "$wanted")

rm -rf "$work"/{raw,unpacked,staged} dist/onnxq-*.whl dist/libonnxq-*.tar.gz
echo "Compiling with ONNXQ_CUDA=$ONNXQ_CUDA"
# CMake reads CUDAARCHS only in a new folder, so each list has its own.
objects="$work/objects$(tr -cd '[:alnum:]' <<< "${CUDAARCHS:-}")"
# glibc 2.28's own C++ runtime is too old for this compiler. exports.map keeps our copy private.
quietly python -m build --wheel --no-isolation --outdir "$work/raw" -Cbuild-dir="$objects" \
  -Ccmake.define.ONNXQ_WERROR="${CI:-false}" -Ccmake.define.ONNXQ_CUDA="$ONNXQ_CUDA" \
  -Ccmake.define.CMAKE_SHARED_LINKER_FLAGS="-static-libstdc++ -static-libgcc"

quietly wheel unpack --dest "$work/unpacked" "$work"/raw/*.whl
package="$(echo "$work"/unpacked/onnxq-*)"
patchelf --remove-rpath "$package/onnxq/lib/libonnxq.so" # the compiler adds its own folder
quietly wheel pack --dest-dir "$work/raw" "$package"
quietly auditwheel repair --plat "manylinux_2_28_$machine" --only-plat --wheel-dir dist "$work"/raw/*.whl

name="lib$(basename "$package")-linux-$machine"
mkdir "$work/staged"
cp -r "$package"/onnxq/{lib,include} "$work/staged"
tar -czf "dist/$name.tar.gz" -C "$work" --owner=0 --group=0 --transform "s/^staged/$name/" staged
du -h dist/onnxq-*.whl "dist/$name.tar.gz"
