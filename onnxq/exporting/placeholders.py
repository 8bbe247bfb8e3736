"""Nodes that stand, during the trace, for what torch cannot write in ONNX by itself."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import onnx_ir as ir
import torch

_DOMAIN = "onnxq.placeholder"

# Gives the nodes that replace one. The last of them makes its outputs.
Expansion = Callable[[ir.Node], list[ir.Node]]


def placeholder(
    kind: str, inputs: list[torch.Tensor], shapes: list[Any], **attributes: Any
) -> Sequence[torch.Tensor]:
    """Outputs of these shapes, and of the first input's type. Outside a trace they are zeros."""
    dtypes = [inputs[0].dtype] * len(shapes)
    return torch.onnx.ops.symbolic_multi_out(
        f"{_DOMAIN}::{kind}", inputs, attributes, dtypes=dtypes, shapes=shapes, version=1
    )


def expand_placeholders(graph: ir.Graph, expansions: Mapping[str, Expansion]) -> None:
    for node in [node for node in graph if node.domain == _DOMAIN]:
        nodes = expansions[node.op_type](node)
        ir.convenience.replace_nodes_and_values(
            graph, node, [node], nodes, node.outputs, nodes[-1].outputs
        )
    graph.opset_imports.pop(_DOMAIN, None)
