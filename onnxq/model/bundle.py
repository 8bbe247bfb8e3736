"""A model is a bundle of one or more graphs, each with a role. A lone file is a bundle of one.

The graphs of a folder go by the names that optimum gives them.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnxq.errors import InputError, some
from onnxq.graph import Model, ModelSource, find_model_file, load
from onnxq.model.merged_decoder import split_merged

MODEL = "model"  # the only graph of its bundle
ENCODER = "encoder_model"
DECODER = "decoder_model"  # reads the first tokens, and starts both caches
WITH_PAST = "decoder_with_past_model"  # reads each later token
MERGED = "decoder_model_merged"  # the two decoders, as the branches of an If
ROLES = (ENCODER, MERGED, DECODER, WITH_PAST)

Graphs = dict[str, Path]  # by role


@dataclass(frozen=True)
class Bundle:
    graphs: Mapping[str, Model]  # by role, one for each file
    path: Path | None  # names the whole: a lone file, or the graphs' folder; None for a proto

    @property
    def is_single(self) -> bool:
        return MODEL in self.graphs

    @property
    def entry(self) -> Model:
        """The graph that reads the user's input. The tokenizer and configs lie beside its file."""
        return self.graphs[MODEL if self.is_single else ENCODER]

    @property
    def files(self) -> list[Path]:
        """The graphs' files and their data files, each once."""
        files = {file.resolve(): file for graph in self.graphs.values() for file in graph.files}
        return list(files.values())

    @property
    def size(self) -> int:
        """In bytes."""
        return sum(file.stat().st_size for file in self.files) or self.entry.proto.ByteSize()

    @cached_property
    def steps(self) -> dict[str, Model]:
        """The graphs in the order that they run, with a merged decoder as its two branches."""
        steps = dict(self.graphs)
        if MERGED in steps and not steps.keys() >= {DECODER, WITH_PAST}:
            steps[DECODER], steps[WITH_PAST] = split_merged(steps[MERGED])
        return {role: steps[role] for role in (MODEL, ENCODER, DECODER, WITH_PAST) if role in steps}


def open_bundle(
    source: ModelSource,
    *,
    rewritten: bool = False,
    other_than: Path | None = None,
    whole: bool = False,
) -> Bundle:
    """Load a file, a folder or a proto. Weights stay on disk.

    `rewritten` and `other_than` choose among a folder's files, as in `find_model_file`. With
    `whole`, a file that is one graph of several stands for all of them.
    """
    if not isinstance(source, str | os.PathLike):
        return Bundle({MODEL: load(source)}, None)
    if paths := find_graphs(source):
        folder = Path(source)
    elif whole and (paths := graphs_beside(source)):
        folder = Path(source).parent
    else:
        file = find_model_file(source, rewritten=rewritten, other_than=other_than)
        return Bundle({MODEL: load(file)}, file)
    return Bundle({role: load(path) for role, path in paths.items()}, folder)


def find_graphs(source: object) -> Graphs | None:
    """The graphs in a folder; None if `source` is no encoder-decoder's folder.

    A hub repository has several variants, such as `encoder_model_fp16.onnx`. The plain one counts.
    """
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(source):
        return None
    folder = Path(source)
    if not any(folder.glob("*.onnx")):
        folder /= "onnx"
    variants = [path.stem.removeprefix(ENCODER) for path in sorted(folder.glob(f"{ENCODER}*.onnx"))]
    whole = {variant: graphs for variant in variants if (graphs := _variant(folder, variant))}
    if len(whole) > 1 and "" not in whole:
        names = some([graphs[ENCODER].name for graphs in whole.values()])
        raise InputError(f"{folder} holds several encoder-decoders ({names}): keep one in a folder")
    if not whole and (folder / f"{WITH_PAST}.onnx").exists() and variants:
        raise InputError(f"{folder} lacks {DECODER}.onnx, which reads the first token")
    return whole.get("") or next(iter(whole.values()), None)


def graphs_beside(file: str | os.PathLike[str]) -> Graphs | None:
    """The graphs that a file is one of, if it is."""
    path = Path(file)
    role = next((role for role in ROLES if path.name.startswith(role)), None)
    return _variant(path.parent, path.stem.removeprefix(role)) if role and path.is_file() else None


def _variant(folder: Path, variant: str) -> Graphs | None:
    paths = {role: folder / f"{role}{variant}.onnx" for role in ROLES}
    graphs = {role: path for role, path in paths.items() if path.exists()}
    return graphs if ENCODER in graphs and graphs.keys() & {DECODER, MERGED} else None


def check_no_other_graphs(folder: Path, written: Collection[str]) -> None:
    """Refuse to write beside a graph that would then pass for a part of the new model."""
    variant = next(iter(written)).removeprefix(ENCODER)
    for name in (role + variant for role in ROLES):
        if name not in written and (folder / name).exists():
            raise InputError(
                f"{folder / name} belongs to another model: remove it, or choose another folder"
            )
