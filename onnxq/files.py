"""Writing the user's files: one staged write, and one guard against overwriting an input."""

import os
import shutil
import zlib
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from itertools import count
from pathlib import Path

from filelock import FileLock, Timeout

from onnxq.errors import InputError

PathLike = str | os.PathLike[str]


def check_outputs(outputs: Iterable[PathLike], inputs: Iterable[PathLike]) -> None:
    """Refuse an output that is not a plain file, or that is one of the inputs by any name."""
    existing = [file for file in inputs if os.path.exists(file)]
    for output in outputs:
        # realpath also sees through a `..` that follows a folder which is yet to be made.
        real = Path(os.path.realpath(output))
        if not real.exists():
            continue
        for file in existing:
            if real.samefile(file):
                raise InputError(f"writing {output} would overwrite the input {file}")
        if not real.is_file():
            raise InputError(f"{output} exists and is not a regular file")


def is_among(file: Path, others: Iterable[Path]) -> bool:
    """Whether an existing file is one of `others`, by any name."""
    return any(other.exists() and file.samefile(other) for other in others)


def free_name(path: Path, is_free: Callable[[Path], bool]) -> Path:
    """`path` if it is free, or else the first free one of a.2.txt, a.3.txt and so on."""
    numbered = (path.with_suffix(f".{number}{path.suffix}") for number in count(2))
    return path if is_free(path) else next(filter(is_free, numbered))


def stamped(text: str, comment: str = "# {}") -> str:
    """The text under a first line, in its format's `comment`, by which `is_untouched` knows it."""
    checksum = zlib.crc32(text.encode())
    notice = f"onnxq wrote this file, and replaces it unless you edit it ({checksum:08x})."
    return f"{comment.format(notice)}\n{text}"


def is_untouched(path: Path, comment: str = "# {}") -> bool:
    """Whether a text file is exactly as onnxq wrote it."""
    text = path.read_text("utf-8", errors="replace") if path.is_file() else ""
    return text == stamped(text.partition("\n")[2], comment)


def write_file(path: PathLike, content: bytes) -> None:
    """Replace one file, or leave it as it was."""
    with staged(Path(path)) as scratch:
        (scratch / Path(path).name).write_bytes(content)


@contextmanager
def staged(main: Path, outdated: Iterable[Path] = (), root: Path | None = None) -> Iterator[Path]:
    """Yields a scratch folder. If the block succeeds, what it holds is moved to `main`'s folder.

    It must then hold a file of `main`'s name, which arrives last: so a model never meets another's
    weights. The `outdated` files, which the block may still add to, go with the old `main`.
    A second writer of `main` is refused. `root` is a folder above `main`'s that gets files too:
    they are staged as far above the scratch folder.
    """
    root = root or main.parent
    # A fixed name, so that the next run clears what a killed one left behind.
    scratch = main.with_name(f"{main.name}.onnxq-partial")
    with _folder_made(main.parent), _only_writer(main):
        shutil.rmtree(scratch, ignore_errors=True)
        try:
            beside_main = scratch / main.parent.relative_to(root)
            beside_main.mkdir(parents=True)
            yield beside_main
            _publish(scratch, root, main, list(outdated))
        except OSError as error:
            # A full disk names no file, and the scratch folder means nothing to the user.
            if error.filename is None or str(error.filename).startswith(str(scratch)):
                error.filename = str(main)
            raise
        finally:
            shutil.rmtree(scratch, ignore_errors=True)


@contextmanager
def _folder_made(folder: Path) -> Iterator[None]:
    """Make a folder, and remove it again if it stays empty."""
    lineage = (folder.absolute(), *folder.absolute().parents)
    new = [path for path in lineage if not path.exists()]
    nearest = next(path for path in lineage if path not in new)
    if not nearest.is_dir():
        raise InputError(f"cannot write into {folder}: {nearest} is a file, not a folder")
    try:
        folder.mkdir(parents=True, exist_ok=True)
        yield
    finally:
        for path in new:
            with suppress(OSError):
                path.rmdir()


@contextmanager
def _only_writer(main: Path) -> Iterator[None]:
    path = main.with_name(f"{main.name}.onnxq-lock")
    lock = FileLock(path, blocking=False)
    try:
        lock.acquire()
    except Timeout:
        raise InputError(f"another process is writing {main}") from None
    except OSError as error:
        error.filename = str(main)
        raise
    try:
        yield
    finally:
        # filelock never settles for a lock on a file that has been removed, so this is safe.
        with suppress(OSError):
            path.unlink()
        lock.release()


def _publish(scratch: Path, root: Path, main: Path, outdated: list[Path]) -> None:
    finished = scratch / main.relative_to(root)
    others = sorted(path for path in scratch.rglob("*") if path.is_file() and path != finished)
    moves = {path: root / path.relative_to(scratch) for path in (*others, finished)}
    check_outputs(moves.values(), inputs=())
    for path in moves:
        with path.open("r+b") as file:
            os.fsync(file.fileno())
    if others or outdated:
        for path in (main, *outdated):
            path.unlink(missing_ok=True)
    for path, destination in moves.items():
        destination.parent.mkdir(parents=True, exist_ok=True)
        os.replace(path, destination)
