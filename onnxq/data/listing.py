"""The files of one kind in a folder as people keep it."""

import os
from collections.abc import Collection, Iterable
from pathlib import Path

import numpy as np

from onnxq.errors import InputError, some, warn

_SYSTEM_FILES = ("__macosx", "desktop.ini", "thumbs.db")


def visible_files(source: str | os.PathLike[str]) -> list[Path]:
    """`source` if it is a file, or else all that lies in and under it, in order of name."""
    root = Path(source)
    if not root.exists():
        raise InputError(f"{root}: no such file or folder")
    found = [] if root.is_dir() else [root]
    for folder, folders, names in os.walk(root, followlinks=True):
        # A link back to a folder that is being walked would list its files again.
        above = {path.resolve() for path in (Path(folder), *Path(folder).parents)}
        folders[:] = [f for f in folders if _shows(f) and Path(folder, f).resolve() not in above]
        found += [Path(folder, name) for name in names if _shows(name)]
    return sorted(found)


def _shows(name: str) -> bool:
    return not name.startswith(".") and name.lower() not in _SYSTEM_FILES


def files_of_kind(
    source: str | os.PathLike[str], suffixes: Collection[str], what: str
) -> list[Path]:
    """Those with one of `suffixes`, in order of name. A warning names the others."""
    files = visible_files(source)
    chosen = [path for path in files if path.suffix.lower() in suffixes]
    expected = {*chosen, *(path.with_suffix(".txt") for path in chosen)}  # captions, transcripts
    others = [path.name for path in files if path not in expected]
    if not chosen:
        found = f"; it has {some(others)}" if others else ""
        raise InputError(f"{source} holds no {what} ({', '.join(suffixes)}){found}")
    if others:
        warn(f"these files in {source} are not read as {what}: {some(others)}")
    return chosen


def shuffled(files: Iterable[Path], seed: int) -> list[Path]:
    """The first files by name are often all of one class or speaker."""
    listed = list(files)
    return [listed[index] for index in np.random.default_rng(seed).permutation(len(listed))]
