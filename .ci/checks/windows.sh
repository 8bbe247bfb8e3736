#!/usr/bin/env bash
# The CPU library cross-compiles for Windows, into one file that exports our functions and no other.
source "$(dirname "$0")/../common.sh"
mingw=x86_64-w64-mingw32
need cmake "$mingw-g++-posix"

quietly cmake -S custom_ops -B "$ONNXQ_BUILD/windows" -DONNXQ_CUDA=OFF -DONNXQ_WERROR=ON \
  -DCMAKE_SYSTEM_NAME=Windows -DCMAKE_SYSTEM_PROCESSOR=AMD64 -DCMAKE_CXX_COMPILER="$mingw-g++-posix"
quietly cmake --build "$ONNXQ_BUILD/windows" --parallel 2
tables="$("$mingw-objdump" -p "$ONNXQ_BUILD/windows/onnxq.dll")"

declared() { echo RegisterCustomOps; grep -oP 'onnxq_\w+(?=\()' custom_ops/include/onnxq.h; }
exported() { sed -n '/Ordinal\/Name Pointer/,/^$/p' <<< "$tables" | awk '/^\t/ {print $NF}'; }
diff <(declared | sort -u) <(exported | sort)
diff <(printf '%s\n' KERNEL32.dll msvcrt.dll) <(grep -oP 'DLL Name: \K.*' <<< "$tables" | sort)
echo "onnxq.dll exports $(exported | wc -l) functions, and needs only Windows' own libraries."
