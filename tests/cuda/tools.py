"""Outside tools that some tests need."""

import os
import shutil
from importlib import metadata
from pathlib import Path

import pytest


def lacking(reason):
    """Skips the test; but CI must not pass by skipping."""
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason)


def packaged_file(package, name):
    try:
        files = metadata.files(package) or []
    except metadata.PackageNotFoundError:
        files = []
    for file in files:
        if file.name == name:
            return Path(file.locate())
    return lacking(f"needs {name}: pip install {package}")


def program(name, package=None):
    if found := shutil.which(name):
        return Path(found)
    return packaged_file(package, name) if package else lacking(f"needs {name}")
