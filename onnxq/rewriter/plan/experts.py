"""Decide which experts become one node.

For the `onnxq` target that is each stack, with its gate. For `ort` it is a whole layer, as QMoE.
Otherwise each expert stays a MatMul of its own, which gives the same result more slowly.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import replace

from onnxq.analysis.activation_functions import GATES, Activation, find_activation
from onnxq.analysis.probes import Prober
from onnxq.analysis.shapes import has_rows_of_choices, have_one_shape
from onnxq.graph import Model, Tensor, ops
from onnxq.graph.constants import stored_proto
from onnxq.graph.ir import only_reader, producer
from onnxq.graph.matrices import RoutedLinear
from onnxq.rewriter.plan.records import FusedExperts, Note, StackJobs, WeightJob
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.targets.blocks import kernel_block

_NEVER_NEGATIVE = ("Softmax", "Sigmoid", "Softplus", "Exp", "Relu", "Sqrt", "Abs", "ReduceL1")
_KEEP_SIGNS = ("Add", "Mul", "Div", "Concat", "Clip", "Max", "Min")
# Only the first input's sign matters to these.
_MOVES = (
    *(ops.VIEWS | ops.CASTS | ops.REARRANGEMENTS | ops.CUTS),
    *("TopK", "GatherElements", "GatherND", "ReduceSum"),
)


def plan_experts(
    prober: Prober, jobs: Sequence[WeightJob], rounded: Container[Tensor], settings: Settings
) -> tuple[list[FusedExperts], list[Note]]:
    """The nodes, and notes."""
    model = prober.model
    job_of = {use: job for job in jobs for use in job.uses if use.routed}
    linears = list(dict.fromkeys(use.routed for use in job_of if use.routed))
    if settings.target.EXPERT_OP is None:
        return [], []
    stacks, reasons = {}, {}
    for routed in linears:
        own_jobs = [job_of[use] for use in routed.uses if use in job_of]
        stack = StackJobs(_without_broadcast_sum(prober, routed), own_jobs)
        if reason := _why_not_stacked(stack, rounded):
            reasons[stack] = reason
        elif not has_rows_of_choices(prober, routed, linears):
            reasons[stack] = "their input may have another shape than their choices"
        else:
            stacks[routed] = stack
    layers = _layers(model, list(stacks.values()), rounded)
    if settings.target.EXPERT_OP == "QMoE":
        fused = []
        for layer in layers:
            if reason := _why_not_qmoe(model, layer, rounded):
                reasons |= dict.fromkeys(layer.stacks, reason)
            else:
                fused.append(layer)
        for stack in set(stacks.values()).difference(s for layer in layers for s in layer.stacks):
            reasons[stack] = "QMoE takes only two projections with a known function between them"
    else:
        gates = {layer.stacks[0]: layer.activation for layer in layers if _is_gate(layer)}
        gates = gates if settings.fuses_linears else {}
        fused = [FusedExperts([stack], gates.get(stack)) for stack in stacks.values()]
    for each in fused:
        each.stacks[0].rows = each.activation.rows if each.activation else None
    labels = sorted((stack.jobs[0].sites[0].label, reason) for stack, reason in reasons.items())
    return fused, [Note("separate_experts", (label,), (reason,)) for label, reason in labels]


def _without_broadcast_sum(prober: Prober, routed: RoutedLinear) -> RoutedLinear:
    """The ops take one share for each choice. A sum with any other shape stays outside them."""
    if routed.weights is None or have_one_shape(prober, routed.chosen, routed.weights):
        return routed
    return replace(routed, nodes=routed.nodes[:-2], weighing=None)


def _why_not_stacked(stack: StackJobs, rounded: Container[Tensor]) -> str | None:
    routed, jobs = stack.routed, stack.jobs
    if len(jobs) < len(routed.uses):
        return "only some are quantized"
    if any(len(job.weight.uses) > 1 for job in jobs):
        return "their weights are also used elsewhere"
    if len({_layout(job) for job in jobs}) > 1:
        return "their formats differ"
    if any(tensor in rounded for node in routed.nodes[:-1] for tensor in node.outputs):
        return "a tensor among them is rounded"
    if len({node.graph for node in routed.nodes}) > 1:
        return "their nodes lie in several graphs"
    return None


def _layout(job: WeightJob) -> tuple[object, ...]:
    length = job.format.block_length(job.weight.n, job.weight.k)
    return job.format.bits, job.ready.block_size if job.ready else length, job.compute


def _layers(
    model: Model, stacks: list[StackJobs], rounded: Container[Tensor]
) -> list[FusedExperts]:
    by_choice = defaultdict(list)
    for stack in stacks:
        by_choice[stack.routed.chosen].append(stack)
    return [
        FusedExperts([up, down], activation)
        for members in by_choice.values()
        for up in members
        for down in members
        if up is not down and down.routed.per_choice and not up.routed.weights
        if (activation := _activation_between(model, up.routed, down.routed, rounded))
    ]


def _activation_between(
    model: Model, up: RoutedLinear, down: RoutedLinear, rounded: Container[Tensor]
) -> Activation | None:
    dtype, rank = up.uses[0].dtype, None if up.chosen.shape is None else len(up.chosen.shape) + 1
    assert dtype is not None
    found = find_activation(model, [up.output], up.stack.n, dtype, rank, end=down.input)
    if not found or any(tensor in rounded for node in found.nodes for tensor in node.inputs):
        return None
    width = up.stack.n if found.rows is None else up.stack.n // 2
    graphs = {node.graph for node in (up.nodes[0], *found.nodes, down.nodes[0])}
    return found if width == down.stack.k and len(graphs) == 1 else None


def _is_gate(layer: FusedExperts) -> bool:
    assert layer.activation
    return layer.activation.rows is not None and layer.activation.name in GATES


def _why_not_qmoe(model: Model, layer: FusedExperts, rounded: Container[Tensor]) -> str | None:
    (up, down), activation = layer.stacks, layer.activation
    assert activation
    first, second = up.routed.stack, down.routed.stack
    is_layer = down.routed.weights and not up.routed.per_choice and first.k == second.n
    if not is_layer or down.routed.input in rounded or not only_reader(down.routed.input):
        return "they are not a plain layer with a weighted sum, as QMoE is"
    if not isinstance((up.routed.chosen.shape or (None,))[-1], int):
        return "QMoE needs to know how many experts a token chooses"
    if not down.routed.weights or _may_be_negative(model, down.routed.weights):
        return "QMoE drops an expert whose share is negative, as these may be"
    known = ("relu", "silu", "gelu_tanh") if activation.rows is None else ("silu", "clamped")
    if activation.name not in known:
        return f"QMoE has no such {activation.name} activation"
    if up.orders is not None or down.orders is not None:
        return "QMoE cannot read its inputs in activation order"
    formats = {(s.jobs[0].format.bits, _stored_block(s.jobs[0])) for s in layer.stacks}
    if len(formats) > 1:
        return "QMoE needs one format for both projections"
    block = formats.pop()[1]
    if first.k % block or second.k % block:
        return f"QMoE needs a block size that divides {first.k} and {second.k}"
    return None


def _may_be_negative(model: Model, shares: Tensor) -> bool:
    pending = [shares]
    for tensor in pending:
        node = producer(tensor)
        if stored_proto(tensor) is not None:
            values = model.constants.fixed_value(tensor)
            if values is None or (values < 0).any():
                return True
        elif node and node.is_op(*_MOVES, *_KEEP_SIGNS):
            sources = node.inputs[:1] if node.op in _MOVES else node.inputs
            pending += [source for source in sources if source.name and source not in pending]
        elif not node or not node.is_op(*_NEVER_NEGATIVE):
            return True
    return False


def _stored_block(job: WeightJob) -> int:
    return kernel_block(job.format.block_length(job.weight.n, job.weight.k), job.weight.k)
