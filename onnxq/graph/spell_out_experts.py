"""Spell out the experts of other exporters as routing.py does, so that each is a plain MatMul.

There are two kinds: ONNX Runtime's MoE node, and a linear with matrices that are gathered from a
stack. The node that is replaced stays in the graph, unread, so that it can have its place back if
none of its experts is quantized.
"""

from collections.abc import Iterable, Iterator

from onnxq.graph.constants import ancestors
from onnxq.graph.edit import Builder, take_over
from onnxq.graph.gathered_experts import find_gathered, spell_gathered
from onnxq.graph.ir import Node, Tensor, Variable
from onnxq.graph.model import Model
from onnxq.graph.moe_node import is_plain_moe, spell_moe
from onnxq.graph.opset import raise_opset
from onnxq.graph.routing import ROUTING_OPSET
from onnxq.graph.serialize import to_proto
from onnxq.graph.shapes import infer_types

_REPLACED = "/onnxq.replaced"  # ends the name of a replaced node's output


def spell_out_experts(source: Model) -> Model:
    """A new model that computes the same, or this one if it has no such experts."""
    if not any(_candidates(source)):
        return source
    if source.opset < ROUTING_OPSET:
        model = raise_opset(source, ROUTING_OPSET)
    else:
        model = Model(source.proto, source.path, source.files)
    infer_types(model)
    changed = False
    for node in list(_candidates(model)):
        output = node.outputs[0]
        b = Builder(model, node.graph, node.name or output.name)
        result = spell_moe(b, node) if node.domain else spell_gathered(b, node)
        if result is not None:
            node.outputs[0] = Variable(output.name + _REPLACED)
            take_over(result, output)
            changed = True
    return Model(to_proto(model), source.path, source.files) if changed else source


def _candidates(model: Model) -> Iterator[Node]:
    for node in model.nodes():
        is_stacked = is_plain_moe(model, node) or find_gathered(model, node)
        if is_stacked and (node.outputs[0].outputs or node.outputs[0].is_output):
            yield node


def settle_replaced(model: Model, quantized: Iterable[Tensor], is_rounded: bool) -> set[Node]:
    """Put back the nodes that nothing is to change in, and return the ones that are to go."""
    replaced = [node for node in model.nodes() if _is_replaced(node)]
    sources = {source for weight in quantized for source in ancestors(weight)} if replaced else ()
    going = set()
    for node in replaced:
        gathered = find_gathered(model, node)
        stacks = [gathered.stack] if gathered else node.inputs[2::2]
        if is_rounded or any(stack in sources for stack in stacks):
            going.add(node)
            continue
        name = node.outputs[0].name.removesuffix(_REPLACED)
        (last,) = (n for n in node.graph.nodes if n.outputs and n.outputs[0].name == name)
        output = last.outputs[0]
        last.detach()
        take_over(node.outputs[0], output)
    return going


def _is_replaced(node: Node) -> bool:
    return len(node.outputs) == 1 and node.outputs[0].name.endswith(_REPLACED)
