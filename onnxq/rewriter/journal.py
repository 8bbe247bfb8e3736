"""What a rewrite has done: in words for its summary, and on disk so that it can be resumed."""

import hashlib
import shutil
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from onnxq import __version__
from onnxq.errors import InputError

Arrays = dict[str, np.ndarray]


class Journal:
    """Named results in a folder, or nowhere. It holds one run's, known by its `fingerprint`."""

    def __init__(self, folder: Path | None = None, fingerprint: str = "") -> None:
        self._folder, self._fingerprint = folder, fingerprint
        self.steps: list[str] = []

    def part(self, name: str) -> "Journal":
        """The journal of one graph, which keeps its results apart and shares the steps."""
        part = Journal(self._folder, f"{self._fingerprint}.{name}")
        part.steps = self.steps
        return part

    def note(self, step: str) -> None:
        if step not in self.steps:
            self.steps.append(step)

    def recall(self, name: str) -> Arrays | None:
        if self._folder is None:
            return None
        try:
            with self._file(self._folder, name).open("rb") as file:
                arrays = dict(np.load(file))
        except (OSError, EOFError, ValueError, BadZipFile):  # never written, or cut short
            return None
        self.note("Resumed from where an earlier run was interrupted.")
        return arrays

    def keep(self, name: str, arrays: Arrays) -> None:
        if self._folder is not None:
            self._folder.mkdir(parents=True, exist_ok=True)
            np.savez(self._file(self._folder, name), **arrays)  # type: ignore[arg-type]

    def array(self, name: str, compute: Callable[[], np.ndarray]) -> np.ndarray:
        """What `compute` returns, or returned in the run that was interrupted."""
        if not (arrays := self.recall(name)):
            self.keep(name, arrays := {name: compute()})
        return arrays[name]

    def _file(self, folder: Path, name: str) -> Path:
        return folder / f"{self._fingerprint}.{name}.npz"


@contextmanager
def journal_for(output: Path, recipe: str, inputs: Iterable[Path]) -> Iterator[Journal]:
    """A journal beside the output, which outlives the block only if that is interrupted."""
    folder = output.with_name(f"{output.name}.onnxq-resume")
    files = (file for path in inputs for file in (path, *sorted(path.rglob("*"))))
    # An input may be a folder that the output is in, with our own scratch files.
    kept = (file for file in files if file.is_file() and f"{output.name}.onnxq-" not in str(file))
    stamps = [(file.name, file.stat().st_size, file.stat().st_mtime_ns) for file in kept]
    fingerprint = hashlib.sha256(ascii((__version__, recipe, stamps)).encode()).hexdigest()[:16]
    new = [path for path in (folder, *folder.parents) if not path.exists()]
    try:
        yield Journal(folder, fingerprint)
    except InputError:  # the same command would fail again, but another run's work must stay
        if folder in new:
            shutil.rmtree(folder, ignore_errors=True)
        for path in new:
            with suppress(OSError):
                path.rmdir()
        raise
    shutil.rmtree(folder, ignore_errors=True)
