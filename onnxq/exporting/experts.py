"""Mixtures of experts, routed so that a token meets only the experts that were chosen for it.

Each product is traced as a placeholder, and then written as graph/routing.py spells it.
"""

import re
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxq.exporting.placeholders import placeholder
from onnxq.graph import routing

_PRODUCT = "MatMulByExpert"


def is_stacked_experts(module: object) -> bool:
    """Whether it follows transformers' common interface for experts."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))


def matrix_name(parameter: str, expert: int) -> str:
    module, _, projection = parameter.rpartition(".")
    return f"{module}.{expert}.{projection}.weight"


def is_later_expert(matrix: str) -> bool:
    """Whether `matrix_name` gave this name to an expert other than the first."""
    return re.search(r"experts\.[1-9]\d*\.\w+\.weight$", matrix) is not None


def feed_forward(experts: Any, project: Callable[..., Any], x: torch.Tensor) -> torch.Tensor:
    """`project` multiplies by the parameter that it is given the name of."""
    if experts.has_gate:
        return project("down_proj", experts._apply_gate(project("gate_up_proj", x)))
    return project("down_proj", experts.act_fn(project("up_proj", x)))


def routed(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: Any
) -> torch.Tensor:
    has_norm = getattr(experts, "has_post_expert_norm", False)
    weights = top_k_weights.to(hidden_states.dtype)

    def project(name: str, x: torch.Tensor) -> torch.Tensor:
        stacked, is_summed = getattr(experts, name), name == "down_proj" and not has_norm
        inputs = [x, top_k_index, stacked]
        inputs += [getattr(experts, f"{name}_bias")] if experts.has_bias else []
        inputs += [weights] if is_summed else []
        rows = top_k_index.shape[: -1 if is_summed else None]
        (y,) = placeholder(
            _PRODUCT,
            inputs,
            [(*rows, stacked.shape[2 if experts.is_transposed else 1])],
            by_rows=int(not experts.is_transposed),
            per_choice=int(x.ndim > top_k_index.ndim),
            has_bias=int(experts.has_bias),
            is_summed=int(is_summed),
        )
        return y

    y = feed_forward(experts, project, hidden_states)
    if not has_norm:
        return y
    normed = experts._apply_post_expert_norm(y.flatten(0, -2), top_k_index.flatten())
    return (normed.view_as(y) * weights[..., None]).sum(-2)


class _Speller:
    def __init__(self, scope: str) -> None:
        self.scope = scope
        self.nodes: list[ir.Node] = []

    def op(self, op: str, *inputs: Any, **attrs: Any) -> ir.Value:
        return self.outputs(op, 1, *inputs, **attrs)[0]

    def outputs(self, op: str, count: int, *inputs: Any, **attrs: Any) -> list[ir.Value]:
        values = [
            x if isinstance(x, ir.Value) else self.op("Constant", value=ir.tensor(np.array(x)))
            for x in inputs
        ]
        name = f"{self.scope}/{op}_{len(self.nodes)}"
        self.nodes.append(ir.node(op, values, attrs, num_outputs=count, name=name))
        return list(self.nodes[-1].outputs)


def _expand_product(node: ir.Node) -> list[ir.Node]:
    x, chosen, stacked, *optional = node.inputs
    assert stacked is not None and stacked.const_value is not None and node.graph is not None
    tensor, graph = stacked.const_value, node.graph
    by_rows, per_choice, has_bias, is_summed = (
        bool(node.attributes.get_int(name))
        for name in ("by_rows", "per_choice", "has_bias", "is_summed")
    )
    count, *sizes = tensor.shape.numpy()
    k, n = sizes[::-1] if by_rows else sizes
    scope, projection = str(node.name).rpartition("/")[0], str(stacked.name).rpartition(".")[2]
    b = _Speller(f"{scope}/{projection}")

    def matrix(expert: int) -> ir.Tensor:
        values = tensor.numpy()[expert]
        return ir.Tensor(np.ascontiguousarray(values.T if by_rows else values))

    def multiply(expert: int, share: ir.Value) -> ir.Value:
        name, shape = matrix_name(str(stacked.name), expert), ir.Shape([k, n])
        values = ir.LazyTensor(partial(matrix, expert), tensor.dtype, shape, name=name)
        weight = ir.val(name, tensor.dtype, shape, const_value=values)
        graph.register_initializer(weight)
        product = b.op("MatMul", share, weight)
        b.nodes[-1].name = f"{scope}/{expert}/{projection}/MatMul"
        return product

    stack = routing.Stack(count, n, k)
    y = routing.routed_linear(b, x, chosen, stack, multiply, per_choice=per_choice)
    if has_bias:
        y = routing.with_bias(b, y, chosen, optional[0])
    if is_summed:
        routing.weighted_sum(b, y, optional[-1])
    return b.nodes


EXPANSIONS = {_PRODUCT: _expand_product}
