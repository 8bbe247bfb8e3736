"""Outside tools that some tests need."""

import shutil
from importlib import metadata
from pathlib import Path

from tests.needs import lacking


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
