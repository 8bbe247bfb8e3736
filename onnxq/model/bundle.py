"""A model is a bundle of one or more graphs, each with a role. A lone file is a bundle of one.

The graphs of a folder go by the names that optimum and published ONNX folders give them.
"""

import os
from collections.abc import Collection, Mapping
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from onnxq.errors import InputError, some
from onnxq.graph import Model, ModelSource, find_model_file, load
from onnxq.model.merged_decoder import is_merged, split_merged

MODEL = "model"  # the only graph of its bundle
ENCODER = "encoder_model"
DECODER = "decoder_model"  # reads the first tokens, and starts both caches
WITH_PAST = "decoder_with_past_model"  # reads each later token
MERGED = "decoder_model_merged"  # the two decoders, as the branches of an If
VISION = "vision_encoder"  # makes embeddings of an image, for a decoder that reads embeddings
EMBED = "embed_tokens"  # makes those of tokens
ROLES = (ENCODER, VISION, EMBED, MERGED, DECODER, WITH_PAST)
STEPS = (MODEL, ENCODER, VISION, EMBED, DECODER, WITH_PAST)  # in the order that they run

_ENCODER_DECODER = (ENCODER, MERGED, DECODER, WITH_PAST)
_VISION_LANGUAGE = (VISION, EMBED, MERGED)

Graphs = dict[str, Path]  # by role


@dataclass(frozen=True)
class Bundle:
    graphs: Mapping[str, Model]  # by role, one for each file
    path: Path | None  # names the whole: a lone file, or the graphs' folder; None for a proto

    @property
    def is_single(self) -> bool:
        return MODEL in self.graphs

    @property
    def is_encoder_decoder(self) -> bool:
        return ENCODER in self.graphs

    @property
    def is_vision_language(self) -> bool:
        return VISION in self.graphs

    @property
    def entry_role(self) -> str:
        return next(role for role in (MODEL, ENCODER, EMBED) if role in self.graphs)

    @property
    def entry(self) -> Model:
        """The graph that reads the user's input, or the text of it.

        The tokenizer and configs lie beside its file.
        """
        return self.graphs[self.entry_role]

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
        return {role: steps[role] for role in STEPS if role in steps}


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
    graphs = {role: load(path) for role, path in paths.items()}
    # A vision-language model's decoder is called merged even where it is one plain graph.
    if VISION in graphs and not is_merged(graphs[MERGED]):
        graphs[DECODER] = graphs.pop(MERGED)
    return Bundle(graphs, folder)


def find_graphs(source: object) -> Graphs | None:
    """The graphs in a folder; None if `source` is no folder of a model that has several.

    A hub repository has several variants, such as `encoder_model_fp16.onnx`. The plain one counts.
    """
    if not isinstance(source, str | os.PathLike) or not os.path.isdir(source):
        return None
    folder = Path(source)
    if not any(folder.glob("*.onnx")):
        folder /= "onnx"
    encoders = [file for role in (ENCODER, VISION) for file in sorted(folder.glob(f"{role}*.onnx"))]
    variants = map(_variant_of, (file.stem for file in encoders))
    whole = {variant: graphs for variant in variants if (graphs := _graphs_of(folder, variant))}
    if len(whole) > 1 and "" not in whole:
        names = some([next(iter(graphs.values())).name for graphs in whole.values()])
        raise InputError(f"{folder} holds several models ({names}): keep one in a folder")
    if not whole:
        _check_none_is_lacking(folder, has_encoder=bool(encoders))
    return whole.get("") or next(iter(whole.values()), None)


def _check_none_is_lacking(folder: Path, *, has_encoder: bool) -> None:
    present = {role for role in ROLES if (folder / f"{role}.onnx").exists()}
    lacking = [role for role in _VISION_LANGUAGE if role not in present]
    if VISION in present and len(lacking) == 1:
        raise InputError(f"{folder} lacks {lacking[0]}.onnx, a part of its vision-language model")
    if has_encoder and WITH_PAST in present:
        raise InputError(f"{folder} lacks {DECODER}.onnx, which reads the first token")


def graphs_beside(file: str | os.PathLike[str]) -> Graphs | None:
    """The graphs that a file is one of, if it is."""
    path = Path(file)
    if not path.name.startswith(ROLES) or not path.is_file():
        return None
    graphs = _graphs_of(path.parent, _variant_of(path.stem))
    return graphs if graphs and path in graphs.values() else None


def _variant_of(name: str) -> str:
    """What follows the role in a graph's name, such as "_fp16"."""
    return next((name.removeprefix(role) for role in ROLES if name.startswith(role)), name)


def _graphs_of(folder: Path, variant: str) -> Graphs | None:
    def existing(roles: Collection[str]) -> Graphs:
        paths = {role: folder / f"{role}{variant}.onnx" for role in roles}
        return {role: path for role, path in paths.items() if path.exists()}

    graphs = existing(_ENCODER_DECODER)
    if ENCODER in graphs and graphs.keys() & {DECODER, MERGED}:
        return graphs
    graphs = existing(_VISION_LANGUAGE)
    # A model that hears as well has a fourth graph, which must not be left behind unsaid.
    hears = bool(existing(["audio_encoder"]))
    return graphs if len(graphs) == len(_VISION_LANGUAGE) and not hears else None


def check_no_other_graphs(folder: Path, written: Collection[str]) -> None:
    """Refuse to write beside a graph that would then pass for a part of the new model."""
    variant = _variant_of(next(iter(written)))
    for name in (role + variant for role in ROLES):
        if name not in written and (folder / name).exists():
            raise InputError(
                f"{folder / name} belongs to another model: remove it, or choose another folder"
            )
