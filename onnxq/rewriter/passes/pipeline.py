"""Run the passes in order."""

from collections.abc import Iterable

import onnx

from onnxq import __version__
from onnxq.graph import to_proto
from onnxq.graph.edit import rename_duplicate_nodes
from onnxq.graph.save import Store
from onnxq.rewriter.passes.activations import Ranges, round_activations
from onnxq.rewriter.passes.storing import Quantized, store_weights
from onnxq.rewriter.passes.weight_uses import replace_weights
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.recipes import recipe_text
from onnxq.rewriter.targets import TARGETS


def apply_plan(
    plan: Plan, results: Iterable[Quantized], ranges: Ranges, data: Store
) -> onnx.ModelProto:
    """Edit `plan.model`, and return it as a proto whose large tensors are all in `data`."""
    model = plan.model
    # Calibration produces its results as they are consumed, and reads the float graph meanwhile.
    stored = store_weights(plan, results, data)
    round_activations(plan, ranges)
    replace_weights(plan, stored)
    if plan.jobs or plan.edges:
        renamed = rename_duplicate_nodes(model)
        if renamed:
            plan.warnings.append(f"renamed {renamed} nodes that had the name of another")
        model.ir_version = max(model.ir_version, TARGETS[plan.settings.target].IR_VERSION)
        model.metadata["onnxq.version"] = __version__
        model.metadata["onnxq.settings"] = recipe_text(
            plan.settings.with_defaults(), with_folders=False
        )
    proto = to_proto(model)
    data.adopt(proto)
    return proto
