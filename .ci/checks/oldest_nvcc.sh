#!/usr/bin/env bash
# The oldest nvcc that docs/install.md promises can build the CUDA kernels.
source "$(dirname "$0")/../common.sh"
need micromamba
toolkit="$ONNXQ_BUILD/oldest-nvcc"
from_conda_forge "$toolkit" cuda-version=12.0 cuda-nvcc-impl
# That nvcc takes no GCC after 12, which is the wheel's.
host="$ONNXQ_BUILD/wheel/compiler/bin/$(uname -m)-conda-linux-gnu-g++"
work="$(mktemp -d)"
trap 'rm -rf "$work"' EXIT

compile() {
  "$toolkit/bin/nvcc" -ccbin "$host" -std=c++17 -O3 --prec-div=false -Icustom_ops/include \
    --generate-code=arch=compute_90a,code=sm_90a -o "$work/output" "$@"
}

# Unoptimized PTX is enough for most files. The two after them use what CUDA 12 added.
for file in custom_ops/cuda/*.cu; do
  compile --ptx -Xcicc -O0 "$file"
done
compile -c custom_ops/cuda/row_gemv.cu
compile -c custom_ops/cuda/hopper_gemm.cu --resource-usage 2> "$work/usage" || { cat "$work/usage"; exit 1; }

# With any other count of registers, setmaxnreg would wait for ever. Each line is tokens, registers.
diff <(printf '%s\n' '128 128' '256 168' '64 128') <(
  grep -oP 'entry function .*wgmma_gemmILi\K\d+|Used \K\d+' "$work/usage" | paste -d' ' - - |
    grep -E '^(64|128|256) ' | LC_ALL=C sort -u
)
echo "nvcc 12.0 compiles the kernels."
