#!/usr/bin/env bash
# The GitHub workflows, ours and the one in docs/ci.md, and the shell scripts here.
source "$(dirname "$0")/../common.sh"
need micromamba
from_conda_forge "$ONNXQ_BUILD/linters" actionlint shellcheck
export PATH="$ONNXQ_BUILD/linters/bin:$PATH"

actionlint .github/workflows/*.yml
awk '/^```/ {inside = /yaml/; next} inside' docs/ci.md | actionlint -stdin-filename docs/ci.md -
shellcheck --external-sources --source-path=SCRIPTDIR .ci/run .ci/*.sh .ci/checks/*.sh
echo "The workflows and scripts are clean."
