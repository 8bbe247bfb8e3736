"""Write quantized weights out as they arrive, so that only a few are in memory at once."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph import Linear
from onnxq.graph.edit import Builder
from onnxq.graph.save import Store
from onnxq.quant import QuantizedWeight
from onnxq.quant.grids import spans_within_float16
from onnxq.quant.weight import stack_rows
from onnxq.rewriter.passes.filters import store_filter
from onnxq.rewriter.plan import Plan, WeightGroup, WeightJob
from onnxq.rewriter.plan.encoders import has_float_bodies
from onnxq.rewriter.plan.records import LayerScale
from onnxq.rewriter.targets import StoredWeight
from onnxq.rewriter.targets.integer import integer_form
from onnxq.rewriter.targets.protocol import IntegerForm

# A job's result, and the factor that its input must be multiplied by, if any.
Quantized = tuple[WeightJob, QuantizedWeight, np.ndarray | None]


@dataclass
class StoredGroup:
    weight: StoredWeight
    input_scale: np.ndarray | None
    input_order: np.ndarray | None


def store_weights(
    plan: Plan, groups: Iterable[WeightGroup], results: Iterable[Quantized], data: Store
) -> dict[WeightGroup, StoredGroup]:
    """Adds constants to the graph, and leaves the rest of it as it is."""
    model, target = plan.model, plan.settings.target
    group_of = {job: group for group in groups for job in group.jobs}
    waiting: dict[WeightJob, QuantizedWeight] = {}
    stored, expands = {}, has_float_bodies(plan)
    for job, weight, input_scale in results:
        group, waiting[job] = group_of[job], weight
        if not all(part in waiting for part in group.jobs):
            continue
        first = group.jobs[0]
        builder = Builder(model, model.graph, first.weight.name)
        joined = stack_rows([waiting.pop(part) for part in group.jobs], group.row_order)
        if group.layer_scale:
            joined = _scaled_rows(joined, group.layer_scale)
        use = next((use for use in first.uses if isinstance(use, Linear)), first.uses[0])
        order = first.ready.order if first.ready else None
        if first.expanded:
            written = store_filter(builder, data, joined)
        else:
            written = replace(
                target.store(builder, data, joined, use),
                expands=expands,
                integer=_integer_form(plan, first, joined),
            )
        stored[group] = StoredGroup(written, input_scale, order)
    return stored


def _integer_form(plan: Plan, job: WeightJob, weight: QuantizedWeight) -> IntegerForm | None:
    if not job.format.bounds_pairs:
        return None
    is_gated = any(site.name in ("mlp_gate", "mlp_gate_up") for site in plan.sites)
    follows_activation = job.sites[0].name == "mlp_down" and not is_gated
    return integer_form(weight, reads_mostly_positive=follows_activation)


def _scaled_rows(weight: QuantizedWeight, layer_scale: LayerScale) -> QuantizedWeight:
    scales = weight.scales.astype(np.float32) * layer_scale.factors[:, None]
    fits = spans_within_float16(scales, weight.bits) and not layer_scale.needs_float32
    return replace(weight, scales=scales.astype(weight.scales.dtype) if fits else scales)
