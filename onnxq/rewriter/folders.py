"""Rewrite an encoder-decoder's graphs as one model, whose weights are all in one data file."""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from onnxq.data.companions import find_companions
from onnxq.errors import InputError, warn
from onnxq.files import PathLike
from onnxq.graph import Model, load
from onnxq.graph.shared_data import SharedStore, save_graphs, staged_graphs
from onnxq.rewriter.destination import copy_companions
from onnxq.rewriter.options import PATH_OPTIONS
from onnxq.rewriter.plan import Plan, make_plan
from onnxq.rewriter.plan.selection import pick_sites
from onnxq.rewriter.rewriting import carry_out
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.sharing import Finished, SharedWeights
from onnxq.rewriter.summary import Summary
from onnxq.running.encoder_decoder import DECODER, ENCODER, MERGED, WITH_PAST, Graphs
from onnxq.running.encoder_decoder.folder import check_no_other_graphs
from onnxq.running.encoder_decoder.merged import join_merged, split_merged

_DEFAULT_FOLDER = "int4"
# The decoder without a past has every weight but the encoder's, and calibrates on whole texts.
_ORDER = (DECODER, MERGED, WITH_PAST, ENCODER)
_IDLE = ("no effect", "nothing to quantize")


@dataclass
class _Part:
    """A plain graph: a file, or a branch of a merged decoder."""

    file: str
    role: str
    model: Model
    plan: Plan
    summary: Summary = field(default_factory=Summary)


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
    inputs = [*files, *find_companions(graphs[ENCODER]), *map(Path, named)]
    parts = _plan(models, graphs, settings)

    copied = []
    if dry_run:
        store = SharedStore()
        _rewrite_parts(parts, models, store, dry_run)
    else:
        with staged_graphs(folder, names, inputs) as (scratch, store):
            _rewrite_parts(parts, models, store, dry_run)
            save_graphs(store, scratch)
            copied = copy_companions(graphs[ENCODER], folder / names[0], scratch)
    return Summary(
        input=str(source),
        output=str(folder),
        target=settings.target,
        dry_run=dry_run,
        input_bytes=sum(file.stat().st_size for file in files),
        output_bytes=store.total_size,
        copied=copied,
        recipe=None,
        graphs=names,
        **_joined_summary(parts),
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


def _plan(models: dict[str, Model], graphs: Graphs, settings: Settings) -> list[_Part]:
    lenient, parts = replace(settings, lenient=True), []
    for role, model in models.items():
        plain = {role: model}
        if role == MERGED:
            plain = dict(zip((DECODER, WITH_PAST), split_merged(model), strict=True))
        parts += [_Part(graphs[role].name, r, *make_plan(m, lenient)) for r, m in plain.items()]
    _check_selectors(parts, settings)
    for note, count in Counter(note for part in parts for note in set(part.plan.notes)).items():
        # What has no effect on one graph may have one on another.
        if count == len(parts) or not any(words in note for words in _IDLE):
            warn(note)
    return parts


def _check_selectors(parts: Sequence[_Part], settings: Settings) -> None:
    """Each must match in some graph. The model that is passed serves `tensor:` selectors alone."""
    sites, errors = [site for part in parts for site in part.plan.sites], []
    for part in parts:
        try:
            pick_sites(part.model, sites, settings)
        except InputError as error:
            errors.append(error)
    if len(errors) == len(parts):
        raise errors[0]


def _rewrite_parts(
    parts: Sequence[_Part], models: dict[str, Model], store: SharedStore, dry_run: bool
) -> None:
    finished: Finished = {}
    protos: dict[str, list[onnx.ModelProto]] = {}
    for part in parts:
        shared = SharedWeights(part.model, part.plan, finished, dry_run)
        part.summary["dry_run"] = dry_run
        arguments = (part.model, part.plan, shared.samples, part.summary, store, shared.quantize)
        protos.setdefault(part.file, []).append(carry_out(*arguments))
        entries = zip(part.plan.jobs, part.summary["weights"], strict=True)
        part.summary["weights"] = [entry for job, entry in entries if job not in shared.reused]
    for file, (first, *later) in protos.items():
        store.graphs[file] = join_merged(models[MERGED].proto, first, *later) if later else first


def _joined_summary(parts: Sequence[_Part]) -> dict[str, object]:
    """A weight is listed once, and a graph that is both a file and a branch counts once."""
    by_role = {part.role: part for part in reversed(parts)}
    distinct = [by_role[role] for role in (ENCODER, DECODER, WITH_PAST) if role in by_role]

    def entries(key: str, of: Sequence[_Part]) -> Iterator[dict]:
        return (entry | {"graph": part.file} for part in of for entry in part.summary[key])

    def texts(key: str) -> list[str]:
        return list(dict.fromkeys(text for part in distinct for text in part.summary[key]))

    weights = list(entries("weights", parts))
    count = sum(entry["k"] * entry["n"] for entry in weights)
    fusions = [part.summary["fusions"] for part in distinct]
    return {
        "opset": max(part.summary["opset"] for part in parts),
        "quantized_weights": count,
        "bits_per_weight": 8 * sum(entry["bytes"] for entry in weights) / count if count else None,
        "weights": weights,
        **{key: texts(key) for key in ("float_types", "slow_paths", "advice")},
        **{key: list(entries(key, distinct)) for key in ("activations", "hidden", "attention")},
        "steps": [step for part in parts for step in part.summary["steps"]],
        "fusions": {kind: sum(counts[kind] for counts in fusions) for kind in fusions[0]},
        "skipped": list(entries("skipped", distinct[:2])),  # the last has the decoder's again
    }
