"""Store the experts of a stack as one weight, and put one node in the place of their linears."""

from collections.abc import Iterable, Iterator

import numpy as np

from onnxq.graph import Model, Tensor
from onnxq.graph.edit import Builder, take_over
from onnxq.graph.ir import producer
from onnxq.graph.save import Store
from onnxq.quant import QuantizedWeight
from onnxq.quant.weight import stack_rows
from onnxq.rewriter.passes.storing import Quantized
from onnxq.rewriter.plan import Plan, WeightGroup, WeightJob
from onnxq.rewriter.plan.records import FusedExperts, StackJobs
from onnxq.rewriter.targets import StoredWeight
from onnxq.rewriter.targets.experts import Experts, expert_matmul, qmoe


class ExpertStacks:
    def __init__(self, model: Model, plan: Plan) -> None:
        self._model, self._plan = model, plan
        stacks = [stack for fused in plan.experts for stack in fused.stacks]
        self._stack_of = {job: stack for stack in stacks for job in stack.jobs}
        self._stored: dict[StackJobs, StoredWeight] = {}

    def other_groups(self) -> list[WeightGroup]:
        """Those that are in no stack, and so are left to the other passes."""
        return [group for group in self._plan.groups if group.jobs[0] not in self._stack_of]

    def store(self, results: Iterable[Quantized], data: Store) -> Iterator[Quantized]:
        """Write each stack out when it is complete, and pass the other results on."""
        waiting: dict[WeightJob, QuantizedWeight] = {}
        target = self._plan.settings.target
        for job, weight, input_scale in results:
            stack = self._stack_of.get(job)
            if stack is None:
                yield job, weight, input_scale
                continue
            assert input_scale is None, "the experts of one node share their input"
            waiting[job] = stack_rows([weight.pack()], stack.rows)
            if all(each in waiting for each in stack.jobs):
                b = Builder(self._model, self._model.graph, stack.jobs[0].weight.name + "/stack")
                whole = stack_rows([waiting.pop(each) for each in stack.jobs])
                self._stored[stack] = target.store(b, data, whole, job.uses[0])

    def fuse(self) -> None:
        """Leaves the experts' nodes and float weights unread, for `Graph.cleanup` to remove."""
        for fused in self._plan.experts:
            output, first = fused.output, fused.stacks[0].routed.nodes[0]
            b = Builder(self._model, first.graph, first.name.rpartition("/")[0] or output.name)
            result, last = self._node(b, fused), producer(output)
            assert last is not None
            last.detach()
            # A runtime cannot infer what comes after a custom op, so it is written down.
            output.dtype, output.declare = fused.stacks[0].jobs[0].uses[0].dtype, True
            take_over(result, output)

    def _node(self, b: Builder, fused: FusedExperts) -> Tensor:
        stack, activation = fused.stacks[0], fused.activation
        routed, job = stack.routed, stack.jobs[0]
        parts = [self._experts(b, each) for each in fused.stacks]
        dtype, weights = job.uses[0].dtype, fused.stacks[-1].routed.weights
        assert dtype is not None
        if len(parts) == 2:
            assert activation and weights
            up, down, x = *parts, routed.input
            return qmoe(b, x, routed.chosen, weights, up, down, activation, dtype, job.compute)
        a, per_choice = routed.input, routed.per_choice
        if (orders := stack.orders) is not None:
            a, per_choice = _in_activation_order(b, stack, orders), True
        gate = activation.name if activation else None
        return expert_matmul(
            b, a, routed.chosen, weights, parts[0], dtype, job.compute, gate, per_choice=per_choice
        )

    def _experts(self, b: Builder, stack: StackJobs) -> Experts:
        bias = stack.routed.bias
        if bias and stack.rows is not None:
            bias = b.constant(self._model.constants.value(bias)[:, stack.rows])
        return Experts(stack.routed.stack, self._stored[stack], bias)


def _in_activation_order(b: Builder, stack: StackJobs, orders: np.ndarray) -> Tensor:
    """A row for each choice, in the order that its expert's columns are stored in."""
    routed = stack.routed
    columns = b.op("Gather", orders.astype(np.int32), routed.chosen)
    rows = routed.input
    if not routed.per_choice:
        rows = b.op("Expand", b.op("Unsqueeze", rows, [-2]), b.op("Shape", columns))
    return b.op("GatherElements", rows, columns, axis=-1)
