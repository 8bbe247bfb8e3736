# Builds a wheel for each system, and runs `onnxq doctor` on it. Nothing is published.
# pyproject.toml has cibuildwheel's settings.
name: wheels
on:
  push:
    tags: ["v*"]
  pull_request:
    paths: [custom_ops/**, pyproject.toml, .github/workflows/wheels.yml]
  workflow_dispatch:
permissions:
  contents: read

jobs:
  wheel:
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    runs-on: ${{ matrix.system }}
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.12"
      - run: python -m pip install "cibuildwheel>=3,<5"
      - run: python -m cibuildwheel --output-dir wheelhouse
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.system }}
          path: wheelhouse/*.whl
          if-no-files-found: error
