"""The `onnxq` target: our own ops, each with a function body that stock ONNX Runtime can run."""

import hashlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper

from onnxq.graph import Graph, Model, Tensor, Variable, node_to_proto
from onnxq.graph.edit import Builder
from onnxq.graph.products import DOMAIN
from onnxq.quant.activation import ActivationFormat
from onnxq.rewriter.targets import blocks, ort
from onnxq.rewriter.targets.interface import Epilogue, Rounding, StoredWeight
from onnxq.rewriter.targets.rounding import needed_opset

IR_VERSION = 10  # for function overloads
WEIGHT_OPSET = ort.WEIGHT_OPSET

store = blocks.store

Inputs = dict[str, Tensor | None]
Body = Callable[[Builder, dict[str, Any]], Sequence[Tensor]]


class _BodyBuilder(Builder):
    """Builds a function's nodes. A function has its own names, and no initializers."""

    def __init__(self, model: Model) -> None:
        super().__init__(model, Graph(onnx.GraphProto(), None), "")
        self._count = 0

    def fresh_name(self, word: str) -> str:
        self._count += 1
        return f"{word.lower()}{self._count}"

    def constant(self, values: np.ndarray) -> Tensor:
        return self.op("Constant", value=numpy_helper.from_array(values))


def _call(
    b: Builder,
    op: str,
    inputs: Inputs,
    attrs: dict[str, Any],
    types: Sequence[np.dtype],
    body: Body | None,
) -> list[Tensor]:
    """Add one of our nodes, and its function if the model lacks it. `types` starts with T."""
    count = len(attrs.get("split", ())) or 1
    node = b.node(op, list(inputs.values()), count, DOMAIN, **attrs)
    for output in node.outputs:
        output.dtype, output.declare = types[0], True
    if body is None:
        return list(node.outputs)
    # A body is written for one signature, so that it needs no branches. Overloads tell them apart.
    present = [name for name, tensor in inputs.items() if tensor]
    signature = repr((present, sorted(attrs.items()), [dtype.name for dtype in types], b.opset))
    node.overload = hashlib.sha256(signature.encode()).hexdigest()[:12]
    key = (DOMAIN, op, node.overload)
    if key not in b.model.functions:
        inner = _BodyBuilder(b.model)
        outputs = body(inner, {name: tensor and Variable(name) for name, tensor in inputs.items()})
        domains = sorted({"", *(inner_node.domain for inner_node in inner.graph.nodes)})
        b.model.functions[key] = helper.make_function(
            DOMAIN,
            op,
            list(inputs)[: len(node.inputs)],
            [output.name for output in outputs],
            [node_to_proto(inner_node) for inner_node in inner.graph.nodes],
            [helper.make_opsetid(domain, b.model.opsets[domain]) for domain in domains],
            attributes=sorted(attrs),
            overload=node.overload,
        )
    return list(node.outputs)


def _weight_inputs(weight: StoredWeight) -> Inputs:
    return {"codes": weight.codes, "scales": weight.scales, "zeros": weight.zeros}


def _weight_attrs(weight: StoredWeight) -> dict[str, Any]:
    return {"K": weight.k, "N": weight.n, "block_size": weight.block_size}


def _inside(weight: StoredWeight, formal: dict[str, Any]) -> StoredWeight:
    """The weight as a function's body sees it."""
    return replace(weight, codes=formal["codes"], scales=formal["scales"], zeros=formal["zeros"])


def matmul(
    b: Builder, x: Tensor, weight: StoredWeight, dtype: np.dtype, compute: str, epilogue: Epilogue
) -> list[Tensor]:
    def body(inner: Builder, formal: dict[str, Any]) -> list[Tensor]:
        extras = replace(epilogue, bias=formal["bias"], residual=formal["residual"])
        return ort.matmul(inner, formal["A"], _inside(weight, formal), dtype, compute, extras)

    inputs = {
        "A": x,
        **_weight_inputs(weight),
        "bias": epilogue.bias,
        "residual": epilogue.residual,
    }
    attrs = {**_weight_attrs(weight), "compute": compute}
    if epilogue.gate:
        attrs["gate"] = epilogue.gate
    if epilogue.split:
        attrs["split"] = list(epilogue.split)
    return _call(b, f"Int{weight.bits}MatMul", inputs, attrs, (dtype, weight.scale_type), body)


def lookup(b: Builder, indices: Tensor, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    def body(inner: Builder, formal: dict[str, Any]) -> list[Tensor]:
        return [ort.lookup(inner, formal["indices"], _inside(weight, formal), dtype)]

    inputs = {"like": b.constant(np.zeros((), dtype)), "indices": indices, **_weight_inputs(weight)}
    attrs = {**_weight_attrs(weight), "bits": weight.bits}
    return _call(b, "QuantGather", inputs, attrs, (dtype, weight.scale_type), body)[0]


def dequantize(b: Builder, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    def body(inner: Builder, formal: dict[str, Any]) -> list[Tensor]:
        return [ort.dequantize(inner, _inside(weight, formal), dtype)]

    inputs = {"like": b.constant(np.zeros((), dtype)), **_weight_inputs(weight)}
    attrs = {**_weight_attrs(weight), "bits": weight.bits}
    (matrix,) = _call(b, "Dequantize", inputs, attrs, (dtype, weight.scale_type), body)
    matrix.shape = (weight.n, weight.k)
    return matrix


def rounding_opset(format: ActivationFormat) -> int:
    return WEIGHT_OPSET if format.stochastic else needed_opset(format)


def round(b: Builder, x: Tensor, dtype: np.dtype, rounding: Rounding) -> Tensor:
    def body(inner: Builder, formal: dict[str, Any]) -> list[Tensor]:
        return [ort.round(inner, formal["X"], dtype, rounding)]

    format = rounding.format
    attrs: dict[str, Any] = {"format": format.format, "scope": format.group}
    if isinstance(format.group, int):
        attrs |= {"scope": "group", "group_size": format.group}
    if format.format == "int":
        attrs |= {"bits": format.bits, "grid": format.grid, "asymmetric": int(format.asymmetric)}
    if format.stochastic:
        attrs |= {"stochastic": 1, "seed": format.seed, "site": rounding.noise_key}
    portable = None if format.stochastic else body
    (y,) = _call(b, "QuantizeDequantize", {"X": x}, attrs, (dtype,), portable)
    y.shape = x.shape
    return y
