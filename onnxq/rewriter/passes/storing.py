"""Write quantized weights out as they arrive, so that only a few are in memory at once."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from onnxq.graph import Model, Product
from onnxq.graph.edit import Builder
from onnxq.graph.save import Store
from onnxq.quant import QuantizedWeight
from onnxq.quant.weight import stack_rows
from onnxq.rewriter.passes.filters import store_filter
from onnxq.rewriter.plan import Plan, WeightGroup, WeightJob
from onnxq.rewriter.targets import TARGETS, StoredWeight

# A job's result, and the factor that its input must be multiplied by, if any.
Quantized = tuple[WeightJob, QuantizedWeight, np.ndarray | None]


@dataclass
class StoredGroup:
    weight: StoredWeight
    input_scale: np.ndarray | None
    input_order: np.ndarray | None


def store_weights(
    model: Model, plan: Plan, results: Iterable[Quantized], data: Store
) -> dict[WeightGroup, StoredGroup]:
    """Adds constants to the graph, and leaves the rest of it as it is."""
    target = TARGETS[plan.settings.target]
    group_of = {job: group for group in plan.groups for job in group.jobs}
    waiting: dict[WeightJob, QuantizedWeight] = {}
    stored = {}
    for job, weight, input_scale in results:
        group, waiting[job] = group_of[job], weight
        if not all(part in waiting for part in group.jobs):
            continue
        first = group.jobs[0]
        builder = Builder(model, model.graph, first.weight.name)
        joined = stack_rows([waiting.pop(part) for part in group.jobs], interleave=bool(group.gate))
        use = next((use for use in first.uses if isinstance(use, Product)), first.uses[0])
        order = first.ready.order if first.ready else None
        if first.expanded:
            written = store_filter(builder, data, joined)
        else:
            written = target.store(builder, data, joined, use)
        stored[group] = StoredGroup(written, input_scale, order)
    return stored
