"""Find the model file that a user means, and say what a file is when it is not a model."""

import os
from pathlib import Path

from onnxq.errors import InputError, some

REWRITTEN_SUFFIX = ".int4.onnx"  # of a rewrite's default output
_LFS_HEAD = b"version https://git-lfs"


def find_model_file(
    source: str | os.PathLike[str], *, rewritten: bool = False, other_than: Path | None = None
) -> Path:
    """The path itself, or the one model in a folder. Symbolic links are not followed.

    A folder may hold a model and its rewrite. Whatever runs a model asks for the `rewritten` one,
    and whatever needs an original gets the other. The file `other_than` is passed over.
    """
    path = Path(source)
    if path.is_dir():
        return _model_in(path, rewritten, other_than)
    if not path.exists():
        raise InputError(f"{path}: no such file")
    if not path.is_file():
        raise InputError(f"{path} is not a regular file")
    return path


def _model_in(folder: Path, rewritten: bool, other_than: Path | None) -> Path:
    found = sorted(folder.glob("*.onnx")) or sorted(folder.glob("onnx/*.onnx"))
    if not found:
        hint = " `onnxq export` makes one." if (folder / "config.json").exists() else ""
        raise InputError(f"{folder} holds no .onnx file.{hint}")
    if other_than:
        others = [path for path in found if not (path.exists() and path.samefile(other_than))]
        found = others or found
    wanted = [path for path in found if path.name.endswith(REWRITTEN_SUFFIX) == rewritten] or found
    if len(wanted) > 1:
        names = some([path.name for path in wanted], most=8)
        raise InputError(f"{folder} holds {len(wanted)} models ({names}): name one")
    return wanted[0]


def is_lfs_pointer(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(_LFS_HEAD)) == _LFS_HEAD


def starts_as_model(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(1) == b"\x08"  # the key of ir_version, which every writer puts first


def why_not_a_model(path: Path) -> str:
    """The likely reason that a file did not parse as ONNX."""
    with path.open("rb") as file:
        head = file.read(16)
    convert = "not ONNX. `onnxq export` converts a Hugging Face model"
    if not head:
        return "is empty"
    if is_lfs_pointer(path):
        return "is a Git LFS pointer, not the model: run `git lfs pull`"
    if head[8:9] == b"{" and head[5:8] == b"\0\0\0":
        return f"is a safetensors file, {convert}"
    if head.startswith((b"PK\x03\x04", b"\x80\x02", b"\x80\x03", b"\x80\x04", b"\x80\x05")):
        return f"is a torch checkpoint or another zip or pickle file, {convert}"
    if head.startswith(b"GGUF"):
        return "is a GGUF file, not ONNX"
    if head[4:8] == b"ORTM":
        return "is in ONNX Runtime's .ort format: give the .onnx file that it came from"
    if starts_as_model(path):
        return "is truncated or damaged: it starts as an ONNX model but does not parse"
    return "is not an ONNX model"
