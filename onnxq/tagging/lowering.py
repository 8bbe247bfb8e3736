"""Build the Flow of a model. Fused nodes are opened into the plain ops that they stand for."""

from collections.abc import Iterator, Sequence

from onnxq.graph import Linear, Model, Node, Tensor, Use, Weight, ops
from onnxq.graph.ir import producer
from onnxq.graph.ops import DOMAIN
from onnxq.tagging.flow import (
    ACTIVATION,
    ATTENTION,
    BILINEAR,
    LINEAR,
    LOOKUP,
    NORM,
    OPAQUE,
    PART,
    Flow,
    Value,
)

Inputs = list[tuple[int, Value]]


_KINDS = {
    **{op: NORM for (_, op), norm in ops.NORMS.items() if not norm.skip},
    **dict.fromkeys(("LpNormalization", "MeanVarianceNormalization"), NORM),
    **dict.fromkeys(ops.ACTIVATIONS, ACTIVATION),
    **dict.fromkeys(("MatMul", "FusedMatMul", "Gemm", "Einsum"), BILINEAR),
    **dict.fromkeys((*ops.CUTS, "SequenceAt"), PART),
    **dict.fromkeys((*ops.CONTROL_FLOW, *ops.CONVOLUTIONS, *ops.RECURRENT), OPAQUE),
    "EmbedLayerNormalization": OPAQUE,
    "Sum": "Add",
    "CastLike": "Cast",
}
# Their other inputs are shapes, indices or scales, even when computed from data.
_READS_ONE = {
    *(ops.RESHAPES | ops.CASTS | ops.REARRANGEMENTS | ops.CUTS),
    *("Dropout", "Pad", "SplitToSequence", "SequenceAt", "QuantizeLinear", "DequantizeLinear"),
}


def build_flow(model: Model, weights: Sequence[Weight]) -> Flow:
    builder = _Builder(model, weights)
    for node in _canonical_order(model):
        builder.lower(node)
    return builder.flow


def _canonical_order(model: Model) -> Iterator[Node]:
    """Depth first from the outputs, then whatever no output needs."""
    seen: set[Node] = set()
    stack: list[tuple[Node | None, Iterator[Node | None]]] = [
        (None, iter([*map(producer, model.graph.outputs), *model.nodes()]))
    ]
    while stack:
        node, pending = stack[-1]
        before = next((n for n in pending if n is not None and n not in seen), None)
        if before is not None:
            seen.add(before)
            stack.append((before, map(producer, _needs(before))))
        else:
            stack.pop()
            if node is not None:
                yield node


def _needs(node: Node) -> list[Tensor]:
    return [*node.inputs, *(tensor for body in node.bodies() for tensor in body.outputs)]


class _Builder:
    def __init__(self, model: Model, weights: Sequence[Weight]) -> None:
        self.model = model
        self.flow = Flow()
        self.uses = {use.node: use for weight in weights for use in weight.uses}
        stacks = {use.routed: None for use in self.uses.values() if use.routed}
        self.routed = {node: routed for routed in stacks for node in routed.nodes}
        self.values: dict[Tensor, Value] = {
            tensor: Value(tensor)
            for graph in model.graph.graphs()
            for tensor in graph.inputs
            if not model.constants.is_constant(tensor)
        }

    def lower(self, node: Node) -> None:
        if node.op in ops.SHAPE_READERS or not node.outputs:
            return
        read = node.inputs[:1] if node.op in _READS_ONE else _needs(node)
        inputs = [(slot, self.values[t]) for slot, t in enumerate(read) if t in self.values]
        if routed := self.routed.get(node):
            if node is routed.nodes[-1]:
                operand = [(0, self.values[routed.input])] if routed.input in self.values else []
                self._add(LINEAR, routed.nodes[0], operand, node.outputs, routed.uses[0])
        elif node in self.uses:
            self._weighted(node, self.uses[node])
        elif not inputs:
            return
        elif node.key in ops.ATTENTION:
            self._attention(node, inputs)
        elif node.key in ops.NORMS and ops.NORMS[node.key].skip:
            self._skip_norm(node, inputs)
        elif node.op == "DynamicQuantizeLinear":
            self._add(node.op, node, inputs, node.outputs[:1])
        else:
            self._plain(node, inputs)

    def _add(
        self,
        kind: str,
        node: Node,
        inputs: Inputs,
        outputs: Sequence[Tensor | None] = (None,),
        use: Use | None = None,
    ) -> list[Value]:
        named = [tensor if tensor is not None and tensor.name else None for tensor in outputs]
        values = self.flow.add(kind, node, inputs, named, use)
        self.values.update((value.tensor, value) for value in values if value.tensor is not None)
        return values

    def _biased(self, node: Node, operand: tuple[int, Value]) -> tuple[int, Value]:
        return operand[0], self._add("Add", node, [operand])[0]

    def _plain(self, node: Node, inputs: Inputs) -> None:
        kind = _KINDS.get(node.op, node.op)
        function = self.model.functions.get((node.domain, node.op, node.overload))
        if function and node.domain != DOMAIN:
            # Named after its contents, a function is classified as they would be if inlined.
            inner = {_KINDS.get(step.op_type, step.op_type) for step in function.node}
            kind = "+".join(sorted(inner - {"Constant"}))
            kind = OPAQUE if kind in (PART, BILINEAR) else kind
        if kind == BILINEAR and all(value.sources == frozenset() for _, value in inputs):
            kind = node.op  # RoPE's angles, for one, are not derived from any projection
        if node.op in ("BiasGelu", "FastGelu") and node.input(1):
            inputs = [self._biased(node, inputs[0])]
        self._add(kind, node, inputs, node.outputs)

    def _weighted(self, node: Node, use: Use) -> None:
        operand = self.values.get(use.input)
        inputs = [(use.input_slot, operand)] if operand else []
        if not isinstance(use, Linear):
            self._add(LOOKUP, node, inputs, node.outputs, use)
            return
        if use.k == 1:  # an outer product, such as positions by RoPE's frequencies
            self._add(OPAQUE, node, inputs, node.outputs, use)
            return

        is_ours = node.domain == DOMAIN
        results, normed = list(node.outputs), [None]
        if is_ours and node.attrs.get("normed"):
            normed = [results.pop()]
        if is_ours and inputs and node.attrs.get("norm"):
            inputs = [(0, self._add(NORM, node, inputs, normed)[0])]
        addend_slot = ops.RESIDUAL_INPUT if is_ours else 2  # or Gemm's C
        added = node.input(addend_slot) if is_ours or use.spelling.has_addend else None
        addend = self.values.get(added) if added else None
        epilogue = {"gate", "split", "activation"} & node.attrs.keys()
        is_attention = node.op.endswith("Attention")
        if not (addend or epilogue or is_attention):
            self._add(LINEAR, node, inputs, results, use)
            return

        result = [(0, self._add(LINEAR, node, inputs, use=use)[0])]
        if is_attention:
            self._attention(node, result)
        elif "split" in epilogue:
            self._add(PART, node, result, results)
        elif "gate" in epilogue:
            gate, up = self._add(PART, node, result, (None, None))
            (gate,) = self._add(ACTIVATION, node, [(0, gate)])
            self._add("Mul", node, [(0, gate), (1, up)], results)
        elif addend:
            self._add("Add", node, [*result, (addend_slot, addend)], results)
        else:
            self._add(ACTIVATION, node, result, results)

    def _attention(self, node: Node, inputs: Inputs) -> None:
        operands = [(slot, value) for slot, value in inputs if slot < 3]
        is_packed = node in self.uses or not node.input(1)
        if is_packed and operands:
            operands = list(enumerate(self._add(PART, node, operands[:1], (None,) * 3)))
        bias = ops.ATTENTION.get(node.key)
        if bias and node.input(bias):
            operands = [self._biased(node, operand) for operand in operands]
        self._add(ATTENTION, node, [*operands, *(i for i in inputs if i[0] >= 3)], node.outputs[:1])

    def _skip_norm(self, node: Node, inputs: Inputs) -> None:
        terms = [(slot, value) for slot, value in inputs if slot < 2]
        bias = ops.NORMS[node.key].bias
        if terms and bias and node.input(bias):
            # The bias was taken from the branch, which may be either term.
            branch = max(terms, key=lambda term: term[1].root.made_by(LINEAR) is not None)
            terms = [self._biased(node, term) if term is branch else term for term in terms]
        (total,) = self._add("Add", node, terms, node.outputs[3:4] or (None,))
        self._add(NORM, node, [(0, total)], node.outputs[:1])
