"""Decide which experts become one node.

For the `onnxq` target that is each stack, with its gate. For `ort` it is a whole layer, as QMoE.
Otherwise each expert stays a product of its own, which gives the same result more slowly.
"""

from collections import defaultdict
from collections.abc import Container, Sequence
from dataclasses import dataclass

import numpy as np

from onnxq.analysis.expert_activations import Activation, find_activation
from onnxq.graph import Model, Tensor
from onnxq.graph.constants import stored_proto
from onnxq.graph.ir import only_reader, producer
from onnxq.graph.matrices import RoutedProduct
from onnxq.rewriter.plan.records import Note, WeightJob
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.targets.blocks import kernel_block

_GATES = ("silu", "gelu", "gelu_tanh")  # of ExpertMatMul
_NEVER_NEGATIVE = ("Softmax", "Sigmoid", "Softplus", "Exp", "Relu", "Sqrt", "Abs", "ReduceL1")
_KEEP_SIGNS = ("Add", "Mul", "Div", "Concat", "Clip", "Max", "Min")
# Only the first input's sign matters to these.
_MOVES = (
    *("TopK", "Gather", "GatherElements", "GatherND", "Slice", "Split", "ReduceSum", "Cast"),
    *("CastLike", "Reshape", "Squeeze", "Unsqueeze", "Expand", "Identity"),
)


@dataclass(eq=False)
class StackJobs:
    routed: RoutedProduct
    jobs: list[WeightJob]  # one for each expert
    rows: np.ndarray | None = None  # the order that each expert's rows are stored in

    @property
    def orders(self) -> np.ndarray | None:
        """[E, K]: the order that each expert reads its input in, if a checkpoint changed any."""
        given = [job.ready.order if job.ready else None for job in self.jobs]
        if all(order is None for order in given):
            return None
        return np.stack([np.arange(self.routed.stack.k) if o is None else o for o in given])


@dataclass(eq=False)
class FusedExperts:
    """One stack, with the gate after it if there is one; or two, and what is between them."""

    stacks: list[StackJobs]
    activation: Activation | None = None

    @property
    def output(self) -> Tensor:
        if self.activation and len(self.stacks) == 1:
            return self.activation.nodes[-1].outputs[0]
        return self.stacks[-1].routed.output


def plan_experts(
    model: Model, jobs: Sequence[WeightJob], rounded: Container[Tensor], settings: Settings
) -> tuple[list[FusedExperts], list[Note]]:
    """The nodes, and notes."""
    job_of = {use: job for job in jobs for use in job.uses if use.routed}
    products = dict.fromkeys(use.routed for use in job_of if use.routed)
    if settings.target.EXPERT_OP is None:
        return [], []
    stacks, reasons = {}, {}
    for routed in products:
        stack = StackJobs(routed, [job_of[use] for use in routed.uses if use in job_of])
        if reason := _why_not_stacked(stack, rounded):
            reasons[stack] = reason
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
            reasons[stack] = "QMoE takes only two products with a known function between them"
    else:
        gates = {layer.stacks[0]: layer.activation for layer in layers if _is_gate(layer)}
        gates = gates if settings.fuses_products else {}
        fused = [FusedExperts([stack], gates.get(stack)) for stack in stacks.values()]
    for each in fused:
        each.stacks[0].rows = each.activation.rows if each.activation else None
    labels = sorted((stack.jobs[0].sites[0].label, reason) for stack, reason in reasons.items())
    return fused, [Note("separate_experts", (label,), (reason,)) for label, reason in labels]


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
        if (activation := find_activation(model, up.routed, down.routed, rounded))
    ]


def _is_gate(layer: FusedExperts) -> bool:
    assert layer.activation
    return layer.activation.rows is not None and layer.activation.name in _GATES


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
        return "QMoE needs one format for both products"
    block = formats.pop()[1]
    if first.k % block or second.k % block:
        return f"QMoE needs a block size that divides {first.k} and {second.k}"
    return None


def _may_be_negative(model: Model, shares: Tensor) -> bool:
    pending = [shares]
    for tensor in pending:
        node = producer(tensor)
        if stored_proto(tensor) is not None:
            if not model.constants.is_fixed(tensor) or (model.constants.value(tensor) < 0).any():
                return True
        elif node and node.is_op(*_MOVES, *_KEEP_SIGNS):
            sources = node.inputs[:1] if node.op in _MOVES else node.inputs
            pending += [source for source in sources if source.name and source not in pending]
        elif not node or not node.is_op(*_NEVER_NEGATIVE):
            return True
    return False


def _stored_block(job: WeightJob) -> int:
    return kernel_block(job.format.block_length(job.weight.n, job.weight.k), job.weight.k)
