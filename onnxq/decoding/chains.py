"""Join consecutive MatMul and attention nodes into Chain nodes, for a session on the CPU.

A step of a small model is some hundred nodes of little work each. Within a chain the threads
stay together, and fetch the next weight while they wait. It changes no result.
"""

import itertools
from collections.abc import Iterator, Sequence

import onnx
from onnx import helper

from onnxq.analysis.attention.form import INPUTS
from onnxq.graph import ops

_LINKS = (*ops.OUR_MATMULS, "Attention", "CrossAttention")  # as in chain_op.cc
_PAST_KEY = INPUTS.index("past_key")
_ABSENT = -1

Nodes = Sequence[onnx.NodeProto]


def chain_nodes(graph: onnx.GraphProto) -> None:
    maker = {name: i for i, node in enumerate(graph.node) for name in node.output if name}
    reads = [(name, i) for i, node in enumerate(graph.node) for name in _names_read(node)]
    if any(maker.get(name, -1) > reader for name, reader in reads):
        return  # ONNX Runtime sorts such nodes itself, but here neighbours prove nothing
    last_reader = dict(reads) | {output.name: len(graph.node) for output in graph.output}
    nodes: list[onnx.NodeProto] = []
    start = 0
    while start < len(graph.node):
        end = _chain_end(graph.node, start, last_reader)
        nodes.append(_chain(graph.node[start:end]) if end > start + 1 else graph.node[start])
        start = end
    if len(nodes) == len(graph.node):
        return
    graph.ClearField("node")
    graph.node.extend(nodes)


def _names_read(node: onnx.NodeProto) -> Iterator[str]:
    yield from node.input
    for attribute in node.attribute:
        for body in (attribute.g, *attribute.graphs):
            yield from (output.name for output in body.output)
            yield from itertools.chain.from_iterable(map(_names_read, body.node))


def _presents(node: onnx.NodeProto) -> Sequence[str]:
    return node.output[1:] if node.op_type == "Attention" else ()


def _chain_end(nodes: Nodes, start: int, last_reader: dict[str, int]) -> int:
    """A chain ends where only its last node's first output and the presents are still needed."""
    end, cache = start + 1, None
    same_type = {nodes[start].input[0]} if nodes[start].input else set()
    presents: set[str] = set()
    needed_until = start
    for i in range(start, len(nodes)):
        node = nodes[i]
        if node.domain != ops.DOMAIN or node.op_type not in _LINKS:
            break
        # One element type serves the whole chain, and one type of cache.
        if node.input[0] not in same_type or presents.intersection(node.input):
            break
        if _presents(node):
            own = next((each.s for each in node.attribute if each.name == "cache"), b"")
            if cache not in (None, own):
                break
            cache = own
        presents.update(_presents(node))
        first, *others = (name for name in node.output if name not in presents)
        same_type.update([first, *others])
        needed_until = max([needed_until, *(last_reader.get(name, i) for name in others)])
        if needed_until <= i:
            end = i + 1
        needed_until = max(needed_until, last_reader.get(first, i))
    return end


def _chain(links: Nodes) -> onnx.NodeProto:
    made = [name for link in links for name in link.output]
    pasts = (link.input[_PAST_KEY] for link in links if _presents(link))
    read = dict.fromkeys(name for link in links for name in link.input)
    # The first two inputs give the node its types.
    inputs = [links[0].input[0], next(pasts, "")]
    inputs += [name for name in read if name and name not in made]
    numbers = {name: number for number, name in enumerate([*inputs, *made])} | {"": _ABSENT}

    outputs = [links[-1].output[0], *(name for link in links for name in _presents(link))]
    chain = helper.make_node("Chain", inputs, outputs, links[0].name, domain=ops.DOMAIN)
    counts = [len(link.output) for link in links]
    chain.attribute.append(helper.make_attribute("output_counts", counts))
    for number, link in enumerate(links):
        op = helper.make_attribute("op", link.op_type)
        wiring = helper.make_attribute("inputs", [numbers[name] for name in link.input])
        for attribute in (op, wiring, *link.attribute):
            chain.attribute.append(attribute)
            chain.attribute[-1].name = f"{number}.{attribute.name}"
    return chain
