"""Run the passes in order."""

from collections.abc import Iterable

import onnx

from onnxq import __version__
from onnxq.graph import Model, to_proto
from onnxq.graph.edit import duplicate_nodes
from onnxq.graph.save import Store
from onnxq.graph.spell_out_experts import settle_replaced
from onnxq.rewriter.passes.activations import Ranges, round_activations
from onnxq.rewriter.passes.attention import declare_caches, fuse_attention
from onnxq.rewriter.passes.convolutions import FittedOps, write_integer_ops
from onnxq.rewriter.passes.experts import ExpertStacks
from onnxq.rewriter.passes.norms import bypass_norms
from onnxq.rewriter.passes.search_ops import move_constants_inside
from onnxq.rewriter.passes.storing import Quantized, store_weights
from onnxq.rewriter.passes.weight_uses import replace_weights
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.recipes import recipe_text


def apply_plan(
    model: Model,
    plan: Plan,
    results: Iterable[Quantized],
    ranges: Ranges,
    fitted: FittedOps,
    data: Store,
) -> onnx.ModelProto:
    """Edit the model, and return it as a proto whose large tensors are all in `data`."""
    unread_in_source = model.graph.unread()
    experts = ExpertStacks(model, plan)
    # Calibration produces its results as they are consumed, and reads the float graph meanwhile.
    stored = store_weights(plan, experts.other_groups(), experts.store(results, data), data)
    unread_in_source -= settle_replaced(
        model, [job.weight.root for job in plan.jobs], bool(plan.edges)
    )
    round_activations(model, plan, ranges)
    write_integer_ops(model, plan, fitted, data)
    caches = fuse_attention(model, plan)
    bypass_norms(model, plan)
    replace_weights(model, plan, stored)
    experts.fuse()
    model.graph.cleanup(keep=unread_in_source)
    if plan.changes_model:
        move_constants_inside(model)
        model.graph.cleanup(keep=unread_in_source)
        for node in duplicate_nodes(model):
            node.name = model.fresh_name(node.name)
        model.ir_version = max(model.ir_version, plan.settings.target.IR_VERSION)
        model.metadata["onnxq.version"] = __version__
        model.metadata["onnxq.settings"] = recipe_text(
            plan.settings.with_defaults(), with_folders=False
        )
    proto = to_proto(model)
    declare_caches(proto.graph, caches)
    data.adopt(proto)
    return proto
