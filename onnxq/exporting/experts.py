"""Mixtures of experts, routed so that a token meets only the experts that were chosen for it.

Tokens are sorted by expert and split, and each expert multiplies its share by a matrix of its own.
So every expert is a plain MatMul, which a rewrite quantizes and calibrates like any other.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import onnx_ir as ir
import torch

from onnxq.exporting.placeholders import placeholder

_PRODUCT = "MatMulByExpert"


def is_stacked_experts(module: object) -> bool:
    """Whether it follows transformers' common interface for experts."""
    return all(hasattr(module, name) for name in ("has_gate", "has_bias", "is_transposed"))


def matrix_name(parameter: str, expert: int) -> str:
    module, _, projection = parameter.rpartition(".")
    return f"{module}.{expert}.{projection}.weight"


def feed_forward(experts: Any, project: Callable[..., Any], x: torch.Tensor) -> torch.Tensor:
    """`project` multiplies by the parameter that it is given the name of."""
    if experts.has_gate:
        return project("down_proj", experts._apply_gate(project("gate_up_proj", x)))
    return project("down_proj", experts.act_fn(project("up_proj", x)))


def routed(
    experts: Any, hidden_states: torch.Tensor, top_k_index: torch.Tensor, top_k_weights: Any
) -> torch.Tensor:
    chosen = top_k_index.shape[-1]
    owners, order = torch.sort(top_k_index.flatten())
    counts = (owners[:, None] == torch.arange(len(experts.down_proj))).sum(0)

    def project(name: str, x: torch.Tensor) -> torch.Tensor:
        weights = getattr(experts, name)
        shape = (x.shape[0], weights.shape[2 if experts.is_transposed else 1])
        by_rows = int(not experts.is_transposed)
        (y,) = placeholder(_PRODUCT, [x, weights, counts], [shape], by_rows=by_rows)
        return y + getattr(experts, f"{name}_bias")[owners] if experts.has_bias else y

    x = hidden_states.index_select(0, torch.div(order, chosen, rounding_mode="floor"))
    y = feed_forward(experts, project, x)
    if getattr(experts, "has_post_expert_norm", False):
        y = experts._apply_post_expert_norm(y, owners)
    by_token = y.index_select(0, torch.argsort(order)).unflatten(0, top_k_index.shape)
    return (by_token * top_k_weights[..., None]).sum(1).to(hidden_states.dtype)


def _expand_product(node: ir.Node) -> list[ir.Node]:
    x, stacked, counts = node.inputs
    assert stacked is not None and stacked.const_value is not None and node.graph is not None
    tensor, by_rows = stacked.const_value, node.attributes.get_int("by_rows")
    count, *sizes = tensor.shape.numpy()
    shape = ir.Shape(sizes[::-1] if by_rows else sizes)

    def matrix(expert: int) -> ir.Tensor:
        values = tensor.numpy()[expert]
        return ir.Tensor(np.ascontiguousarray(values.T if by_rows else values))

    projection = str(stacked.name).rpartition(".")[2]
    scope = str(node.name).rpartition("/")[0]
    split = ir.node("Split", [x, counts], num_outputs=count, name=f"{scope}/{projection}/Split")
    products = []
    for expert, share in enumerate(split.outputs):
        name = matrix_name(str(stacked.name), expert)
        values = ir.LazyTensor(partial(matrix, expert), tensor.dtype, shape, name=name)
        weight = ir.val(name, tensor.dtype, shape, const_value=values)
        node.graph.register_initializer(weight)
        path = f"{scope}/{expert}/{projection}/MatMul"
        products.append(ir.node("MatMul", [share, weight], name=path))
    results = [product.outputs[0] for product in products]
    joined = ir.node("Concat", results, {"axis": 0}, name=f"{scope}/{projection}/Concat")
    return [split, *products, joined]


EXPANSIONS = {_PRODUCT: _expand_product}
