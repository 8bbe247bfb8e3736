"""Rewrite several plain graphs as one model: one set of selectors, weights and figures."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

import onnx

from onnxq.errors import InputError, warn
from onnxq.graph import Model
from onnxq.model.bundle import DECODER, ENCODER, MERGED, WITH_PAST
from onnxq.model.merged_decoder import join_merged, split_merged
from onnxq.model.shared_data import SharedStore
from onnxq.rewriter.journal import Journal, journal_for
from onnxq.rewriter.plan import Plan, make_plan
from onnxq.rewriter.plan.selection import pick_sites
from onnxq.rewriter.recipes import recipe_text
from onnxq.rewriter.rewriting import carry_out
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.sharing import Finished, SharedWeights
from onnxq.rewriter.summary import Summary

_IDLE = ("no effect", "nothing to quantize")


@dataclass
class Part:
    """A plain graph: a file, or a branch of a merged decoder."""

    file: str
    role: str
    model: Model
    plan: Plan
    summary: Summary = field(default_factory=Summary)
    journal: Journal = field(default_factory=Journal)


def plan_parts(models: dict[str, Model], settings: Settings) -> list[Part]:
    """`models` are by role, in the order that they are to be quantized."""
    lenient, parts = replace(settings, lenient=True), []
    for role, model in models.items():
        assert model.path is not None
        plain = {role: model}
        if role == MERGED:
            plain = dict(zip((DECODER, WITH_PAST), split_merged(model), strict=True))
        parts += [Part(model.path.name, r, *make_plan(m, lenient)) for r, m in plain.items()]
    _check_selectors(parts, settings)
    for note, count in Counter(note for part in parts for note in set(part.plan.notes)).items():
        # What has no effect on one graph may have one on another.
        if count == len(parts) or not any(words in note for words in _IDLE):
            warn(note)
    return parts


def _check_selectors(parts: Sequence[Part], settings: Settings) -> None:
    """Each must match in some graph. The model that is passed serves `tensor:` selectors alone."""
    sites, errors = [site for part in parts for site in part.plan.sites], []
    for part in parts:
        try:
            pick_sites(part.model, sites, settings)
        except InputError as error:
            errors.append(error)
    if len(errors) == len(parts):
        raise errors[0]


@contextmanager
def resumable(parts: Sequence[Part], folder: Path, inputs: Sequence[Path]) -> Iterator[None]:
    """Give each part a journal on disk, which is kept until all of them are written."""
    with ExitStack() as journals:
        for part in (part for part in parts if part.plan.settings.calibration):
            place, recipe = folder / f"{part.file}.{part.role}", recipe_text(part.plan.settings)
            part.journal = journals.enter_context(journal_for(place, recipe, inputs))
        yield


def rewrite_parts(
    parts: Sequence[Part], models: dict[str, Model], store: SharedStore, dry_run: bool
) -> None:
    finished: Finished = {}
    protos: dict[str, list[onnx.ModelProto]] = {}
    for part in parts:
        shared = SharedWeights(part.model, part.plan, finished, part.journal, dry_run)
        part.summary["dry_run"] = dry_run
        arguments = (part.model, part.plan, shared.samples, part.summary, store, shared.quantize)
        protos.setdefault(part.file, []).append(carry_out(*arguments))
        entries = zip(part.plan.jobs, part.summary["weights"], strict=True)
        part.summary["weights"] = [entry for job, entry in entries if job not in shared.reused]
    for file, (first, *later) in protos.items():
        store.graphs[file] = join_merged(models[MERGED].proto, first, *later) if later else first


def joined_summary(parts: Sequence[Part]) -> dict[str, object]:
    """A weight is listed once, and a graph that is both a file and a branch counts once."""
    by_role = {part.role: part for part in reversed(parts)}
    distinct = [by_role[role] for role in (ENCODER, DECODER, WITH_PAST) if role in by_role]

    def entries(key: str, of: Sequence[Part]) -> Iterator[dict]:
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
        "steps": list(dict.fromkeys(step for part in parts for step in part.journal.steps)),
        "fusions": {kind: sum(counts[kind] for counts in fusions) for kind in fusions[0]},
        "skipped": list(entries("skipped", [p for p in distinct if p.role != WITH_PAST])),
    }
