"""Rewrite an encoder-decoder's folder, or a merged decoder, with each weight stored once."""

import time
from collections.abc import Sequence
from pathlib import Path
from typing import NoReturn

import onnx

from onnxq.errors import InputError
from onnxq.files import PathLike
from onnxq.graph import Model, load
from onnxq.graph.output import usual_data_path
from onnxq.graph.save import Store
from onnxq.model.bundle import DECODER, ENCODER, MERGED, WITH_PAST, Graphs, check_no_other_graphs
from onnxq.model.config_files import find_companions
from onnxq.model.merged_decoder import is_merged
from onnxq.model.shared_data import SharedStore, save_graphs, staged_graphs
from onnxq.rewriter.destination import copy_companions, write_output
from onnxq.rewriter.options import PATH_OPTIONS
from onnxq.rewriter.parts import joined_summary, plan_parts, resumable, rewrite_parts
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.summary import Summary

_DEFAULT_FOLDER = "int4"
# The decoder without a past has every weight but the encoder's, and calibrates on whole texts.
_ORDER = (DECODER, MERGED, WITH_PAST, ENCODER)


class _FolderSummary(Summary):
    @property
    def model(self) -> NoReturn:
        raise AttributeError("an encoder-decoder is several graphs: see 'output' and 'graphs'")


def rewrite_folder(
    source: PathLike,
    graphs: Graphs,
    output: PathLike | None,
    settings: Settings,
    recipe: PathLike | None,
    dry_run: bool,
) -> Summary:
    started = time.perf_counter()
    _check_options(settings, output)
    folder = Path(source, _DEFAULT_FOLDER) if output is None else Path(output)
    names = [path.name for path in graphs.values()]
    check_no_other_graphs(folder, names)
    models = {role: load(graphs[role]) for role in _ORDER if role in graphs}
    files = {file.resolve() for model in models.values() for file in model.files}
    named = filter(None, (recipe, *map(settings.options.get, PATH_OPTIONS)))
    inputs = [*sorted(files), *find_companions(graphs[ENCODER]), *map(Path, named)]
    parts = plan_parts(models, settings)

    copied = []
    if dry_run:
        store = SharedStore()
        rewrite_parts(parts, models, store, dry_run)
    else:
        writing = staged_graphs(folder, names, inputs)
        with resumable(parts, folder, inputs), writing as (scratch, store):
            rewrite_parts(parts, models, store, dry_run)
            save_graphs(store, scratch)
            copied = copy_companions(graphs[ENCODER], folder / names[0], scratch)
    return _FolderSummary(
        input=str(source),
        output=str(folder),
        target=settings.target,
        dry_run=dry_run,
        input_bytes=sum(file.stat().st_size for file in files),
        output_bytes=store.total_size,
        copied=copied,
        recipe=None,
        graphs=names,
        **joined_summary(parts),
        seconds=round(time.perf_counter() - started, 2),
    )


def _check_options(settings: Settings, output: PathLike | None) -> None:
    if output is not None and (not str(output) or str(output).endswith(".onnx")):
        raise InputError("an encoder-decoder is several files, so its output must be a folder")
    if "max_size" in settings.options:
        raise InputError(
            "--max-size takes one graph; size an encoder-decoder by --bits or a recipe"
        )
    if settings.options.get("cache", "same") != "same":
        raise InputError("--cache is for causal models; an encoder-decoder's keeps its type")


def calibrates_in_halves(model: Model, settings: Settings) -> bool:
    """Whether a file is a merged decoder, into whose If calibration cannot see as it stands."""
    needs_whole = "max_size" in settings.options or settings.options.get("cache", "same") != "same"
    return bool(model.path and settings.calibration) and not needs_whole and is_merged(model)


def rewrite_halves(
    model: Model, path: Path, settings: Settings, inputs: Sequence[Path], result: Summary
) -> None:
    """Write a merged decoder to `path`, and add what was done to `result`."""
    parts = plan_parts({MERGED: model}, settings)

    def make(data: Store) -> onnx.ModelProto:
        store = SharedStore(data.file, usual_data_path(path).name)
        rewrite_parts(parts, {MERGED: model}, store, result["dry_run"])
        data.size = store.size
        result.update(joined_summary(parts), output_bytes=store.total_size)
        return store.graphs[parts[0].file]

    if result["dry_run"]:
        make(Store())
    else:
        with resumable(parts, path.parent, inputs):
            result.update(write_output(path, make, None, model.path, inputs))
