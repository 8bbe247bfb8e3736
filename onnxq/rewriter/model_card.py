"""A folder's model card: the source, settings and measured loss of each rewritten model in it."""

import os
import re
import shlex
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from onnxq import __version__
from onnxq.files import is_untouched, stamped
from onnxq.model.bundle import Bundle
from onnxq.model.config_files import CARD, CARD_COMMENT, own_files
from onnxq.rewriter.destination import Destination
from onnxq.rewriter.options import MODEL_OPTIONS, PATH_OPTIONS, flag
from onnxq.rewriter.settings import Settings
from onnxq.terminal import size_text

_TITLE = "# Quantized with onnxq\n"
_FIGURES = {
    "kl": "KL",
    "top1_agreement": "top-1 agreement",
    "cosine": "cosine",
    "pooled_cosine": "pooled cosine",
}


def stage_card(
    bundle: Bundle,
    settings: Settings,
    summary: Mapping[str, Any],
    destination: Destination,
    scratch: Path,
) -> bool:
    """Stage it, unless the folder has or gets another's card. Returns whether it was staged.

    A model with no config or tokenizer gets none, as it may lie in a folder of other things.
    """
    assert bundle.entry.path
    folder, place = destination.root, destination.root / CARD
    staged_root, is_ours = destination.staged_root(scratch), is_untouched(place, CARD_COMMENT)
    if _has_card(staged_root):
        return False
    if not is_ours and (_has_card(folder) or not _lacks_card(own_files(bundle.entry.path))):
        return False

    heading = _heading(destination.main.relative_to(folder))
    still_there = {
        _heading(file.relative_to(folder)) for file in (*folder.glob("*"), *folder.glob("onnx/*"))
    }
    earlier = re.split(r"\n(?=## )", place.read_text("utf-8"))[1:] if is_ours else []
    sections = [text for text in earlier if text.partition("\n")[0] in still_there - {heading}]
    facts = "".join(f"- {fact}\n" for fact in _facts(bundle, settings, summary))
    text = "\n".join([_TITLE, *sorted([*sections, f"{heading}\n\n{facts}"])])
    (staged_root / CARD).write_bytes(stamped(text, CARD_COMMENT).encode())
    return True


def _has_card(folder: Path) -> bool:
    return any(name.lower() == CARD.lower() for name in os.listdir(folder))


def _lacks_card(files: Mapping[str, Path]) -> bool:
    return bool(files) and CARD.lower() not in map(str.lower, files)


def _heading(file: Path) -> str:
    return f"## {_code(file.as_posix())}"


def _facts(bundle: Bundle, settings: Settings, summary: Mapping[str, Any]) -> Iterator[str]:
    assert bundle.entry.path
    metadata = {entry.key: entry.value for entry in bundle.entry.proto.metadata_props}
    origin = metadata.get("onnxq.source")
    exported = f", exported from {_code(origin)}" if origin else ""
    yield f"Source: {_code(bundle.entry.path.name)}{exported}"

    rules = f", and a recipe's rules ({len(settings.rules)})" if settings.rules else ""
    yield f"Settings: {_code(_command(settings))}{rules}, with onnxq {__version__}"

    before, after = (size_text(summary[key]) for key in ("input_bytes", "output_bytes"))
    yield f"Size: {after}, from {before}"
    if formats := Counter(weight["format"] for weight in summary["weights"]):
        counts = "; ".join(f"{count} as {format}" for format, count in formats.most_common())
        yield f"Weights: {counts}"

    # The reason for no check is left out, since it may quote a path.
    check = summary["check"]
    if check["checked"]:
        names = _FIGURES | {check["figure"]: _FIGURES.get(check["figure"], check["figure"])}
        measured = [key for key in names if check.get(key) is not None]
        figures = ", ".join(f"{names[key].replace('_', ' ')} {check[key]:.4g}" for key in measured)
        yield f"Loss against the source, on {check['data']}: {figures}"
    else:
        yield "Loss: not measured. `onnxq compare` measures it."
    if settings.target.HAS_OWN_OPS:
        yield "Runs on ONNX Runtime, and fastest with `onnxq.session_options()`."


def _command(settings: Settings) -> str:
    """With the name of each file that was read, and not its folder."""
    words = ["onnxq", "rewrite", *(["--for", settings.host] if settings.host else [])]
    for name, option in MODEL_OPTIONS.items():
        value = settings.given.get(name)
        if isinstance(value, bool):
            words.append(flag(name if value else option.opposite or f"no_{name}"))
        elif name in PATH_OPTIONS and value:
            words += [flag(name), Path(value).name or "."]
        elif value is not None:
            words += [
                flag(name),
                ",".join(value) if isinstance(value, list | tuple) else str(value),
            ]
    return shlex.join(words)


def _code(text: str) -> str:
    """A code span, which Markdown shows as it is: on one line, and with no markup or HTML."""
    shown = "".join(char if char.isprintable() else ascii(char)[1:-1] for char in text)
    longest = max(map(len, re.findall("`+", shown)), default=0)
    fence, gap = "`" * (longest + 1), " " if longest else ""
    return f"{fence}{gap}{shown}{gap}{fence}"
