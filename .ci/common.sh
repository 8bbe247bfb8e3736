# shellcheck shell=bash
# The start of wheel.sh and of each script in checks/.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."
export ONNXQ_BUILD="${ONNXQ_BUILD:-$PWD/build}"
unset MAKEFLAGS # the builds below choose their own number of jobs

# need PROGRAM...: skips the check if one is missing; but CI must not pass by skipping.
need() {
  for program in "$@"; do
    command -v "$program" > /dev/null && continue
    echo "$0 did not run: it needs $program" >&2
    if [ -n "${CI:-}" ]; then exit 1; else exit 0; fi
  done
}

# quietly COMMAND...: shows the output only if the command fails.
quietly() {
  local output
  output="$("$@" 2>&1)" || { echo "$output" >&2; return 1; }
}

# from_conda_forge PREFIX PACKAGE...: installs them, unless an earlier run has.
from_conda_forge() {
  local prefix=$1
  shift
  [ "$(cat "$prefix/installed.txt" 2> /dev/null)" = "$*" ] && return
  rm -rf "$prefix"
  quietly micromamba create --yes --prefix "$prefix" --override-channels --channel conda-forge "$@"
  echo "$*" > "$prefix/installed.txt"
}
