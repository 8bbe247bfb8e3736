"""Have whatever reads a fused norm's output read its input. The linears then normalize it.

If the norm is shared, only the linears do. Its output is left for one of them to make.
"""

from onnxq.graph import Model, Node, Tensor, Variable
from onnxq.graph.ir import producer
from onnxq.rewriter.plan import Plan


def bypass_norms(model: Model, plan: Plan) -> None:
    """Leaves the norms' nodes unread, for `Graph.cleanup` to remove."""
    for fused in plan.norms:
        norm, (node, slot) = fused.norm, fused.norm.entry
        readers = list(fused.linears if fused.is_shared else norm.output.outputs)
        source = _keep_only_the_sum(model, norm.skip) if norm.skip else node.inputs[slot]
        for reader in readers:
            reader.inputs[reader.inputs.index(norm.output)] = source
        if fused.is_shared and (last := producer(norm.output)):
            last.outputs[0] = Variable(model.fresh_name("replaced"))


def _keep_only_the_sum(model: Model, skip: Node) -> Tensor:
    """Make a skip norm a plain Add. It stays the same node, which a linear may have claimed."""
    named = [tensor for tensor in skip.outputs[3:] if tensor.name]
    total = named[0] if named else Variable(model.fresh_name(f"{skip.outputs[0].name}/sum"))
    skip.inputs, skip.outputs = skip.inputs[:2], [total]
    skip.op, skip.domain, skip.attrs, skip.source = "Add", "", {}, None
    return total
