"""Carry out a bundle's plans: quantize the weights, edit each graph, and fill a store."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import onnx

from onnxq.graph import Model
from onnxq.model.bundle import DECODER, EMBED, ENCODER, MERGED, MODEL, VISION, WITH_PAST, Bundle
from onnxq.model.merged_decoder import is_merged, join_merged, split_merged
from onnxq.model.shared_data import SharedStore
from onnxq.rewriter import quantizing
from onnxq.rewriter.leftovers import float_constants, left_in_float, weight_reasons
from onnxq.rewriter.passes.first_cache import match_later_cache
from onnxq.rewriter.passes.pipeline import apply_plan
from onnxq.rewriter.passes.storing import Quantized
from onnxq.rewriter.plan import Plan, WeightJob
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.sharing import SharedWeights

# The decoder without a past has every weight but the encoder's, and calibrates on whole texts.
_ORDER = (MODEL, DECODER, MERGED, WITH_PAST, ENCODER, EMBED, VISION)


@dataclass(frozen=True)
class Emitted:
    """What became of one plan."""

    plan: Plan
    file: str
    proto: onnx.ModelProto
    own_jobs: Sequence[WeightJob]  # those that no earlier graph had quantized
    statistics: quantizing.Statistics  # empty if the weights are blank
    left_in_float: list[dict[str, Any]]
    steps: list[str]  # how the codes were chosen, for the summary


def plain_graphs(bundle: Bundle, settings: Settings) -> list[tuple[str, Model]]:
    """New copies of the graphs to plan, with their roles, in the order that they are quantized.

    A merged decoder is split into its two branches, because calibration and a change of the KV
    cache's type do not look inside an If. A lone file that needs neither keeps its layout.
    """
    graphs: list[tuple[str, Model]] = []
    for role in filter(bundle.graphs.__contains__, _ORDER):
        model = bundle.graphs[role]
        must_see_inside = model.path and (settings.calibration or settings.cache)
        if role == MERGED or (role == MODEL and must_see_inside and is_merged(model)):
            graphs += zip((DECODER, WITH_PAST), split_merged(model), strict=True)
        else:
            graphs.append((role, Model(model.proto, model.path, model.files)))
    return graphs


def emit(
    bundle: Bundle,
    plans: Sequence[Plan],
    names: Mapping[str, str],
    store: SharedStore,
    calibration: quantizing.Calibration,
    blank: Callable[[Plan], Iterable[Quantized]] | None = None,
) -> list[Emitted]:
    """Put the graphs in `store`, under their roles' `names`. This uses the plans' models up.

    With `blank`, it gives stand-ins for the weights, so that only the size is right.
    """
    role_of = {model.path: role for role, model in bundle.graphs.items()}
    shared, emitted = SharedWeights(plans), []
    store.shares = len(plans) > 1
    for plan in plans:
        model, remaining = plan.model, shared.remaining(plan)
        floats, reasons = float_constants(model), weight_reasons(model, plan)
        statistics: quantizing.Statistics = {}
        journal = calibration.journal_of(plan)
        if blank:
            samples, new = [], shared.told_apart(blank(remaining))
        else:
            samples = calibration.samples(remaining)
            new = quantizing.quantized_weights(remaining, samples, statistics, journal)
        ranges = quantizing.static_ranges(plan, samples)
        fitted = quantizing.fitted_convolutions(plan, samples, statistics)
        results = shared.results(plan, remaining, new, statistics)
        proto = apply_plan(model, plan, results, ranges, fitted, store)
        left = list(left_in_float(model, floats, reasons))
        file = names[role_of[model.path]]
        emitted.append(Emitted(plan, file, proto, remaining.jobs, statistics, left, journal.steps))

    with_past = next((each.proto for each in emitted if each.plan.role == WITH_PAST), None)

    def finished(each: Emitted) -> onnx.ModelProto:
        starts_cache = each.plan.role == DECODER and each.plan.settings.cache
        return (
            match_later_cache(each.proto, with_past) if starts_cache and with_past else each.proto
        )

    for role, file in names.items():
        first, *later = (finished(each) for each in emitted if each.file == file)
        source = bundle.graphs[role].proto
        store.graphs[file] = join_merged(source, first, *later) if later else first
    return emitted
