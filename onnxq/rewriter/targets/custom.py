"""The `onnxq` target: our own ops, each with a function body that stock ONNX Runtime can run."""

from dataclasses import replace
from typing import Any

import numpy as np

from onnxq.graph import Tensor
from onnxq.graph.edit import Builder
from onnxq.quant import Packing, WeightFormat
from onnxq.quant.activation import ActivationFormat
from onnxq.rewriter.targets import blocks, ort
from onnxq.rewriter.targets.functions import Inputs, call
from onnxq.rewriter.targets.prologue import Prologue, apply_prologue
from onnxq.rewriter.targets.protocol import Epilogue, Rounding, StoredWeight
from onnxq.rewriter.targets.rounding import needed_opset

NAME = "onnxq"
IR_VERSION = 10  # for function overloads
WEIGHT_OPSET = ort.WEIGHT_OPSET
HAS_OWN_OPS = True
HAS_MATMUL = True
FOLLOWS_TENSORRT = False
ATTENTION_OPS: tuple[str, ...] = ("Attention", *ort.ATTENTION_OPS)
EXPERT_OP: str | None = "ExpertMatMul"

_PLAIN_PRODUCTS = {4: "Int4MatMul", 8: "Int8MatMul"}

store = blocks.store
grid = ort.grid


def packing(format: WeightFormat) -> Packing:
    return format.packing


def weight_inputs(weight: StoredWeight) -> Inputs:
    return {"codes": weight.codes, "scales": weight.scales, "zeros": weight.zeros}


def weight_attrs(weight: StoredWeight) -> dict[str, Any]:
    return {"K": weight.k, "N": weight.n, "block_size": weight.block_size}


def inside(weight: StoredWeight, formal: dict[str, Any]) -> StoredWeight:
    """The weight as a function's body sees it."""
    return replace(weight, **{name: formal[name] for name in weight_inputs(weight)})


def matmul(
    b: Builder,
    x: Tensor,
    weight: StoredWeight,
    dtype: np.dtype,
    compute: str,
    epilogue: Epilogue,
    prologue: Prologue | None = None,
) -> list[Tensor]:
    def body(inner: Builder, formal: dict[str, Any]) -> list[Tensor]:
        extras = replace(epilogue, bias=formal["bias"], residual=formal["residual"])
        a = formal["A"]
        if prologue:
            vectors = replace(prologue, gain=formal["gain"], shift=formal["shift"])
            a = apply_prologue(inner, a, dtype, vectors)
        results = ort.matmul(inner, a, inside(weight, formal), dtype, compute, extras)
        return [*results, a] if returns_normed else results

    returns_normed = bool(prologue and prologue.returned)
    inputs = {
        "A": x,
        **weight_inputs(weight),
        "bias": epilogue.bias,
        "residual": epilogue.residual,
    }
    attrs = {**weight_attrs(weight), "compute": compute}
    if epilogue.gate:
        attrs["gate"] = epilogue.gate
    if epilogue.split:
        attrs["split"] = list(epilogue.split)
    if epilogue.activation:
        attrs["activation"] = epilogue.activation
    if prologue:
        inputs |= {"gain": prologue.gain, "shift": prologue.shift}
        attrs |= {"norm": prologue.norm, "epsilon": prologue.epsilon} if prologue.norm else {}
    if returns_normed:
        attrs["normed"] = 1
    op = None if prologue or epilogue.activation else _PLAIN_PRODUCTS.get(weight.bits)
    if op is None:
        op, attrs["bits"] = "QuantMatMul", weight.bits
    types = [dtype] * ((len(epilogue.split) or 1) + returns_normed)
    return call(b, op, inputs, attrs, types, body, (weight.scale_type.name, weight.expands))


def lookup(b: Builder, indices: Tensor, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    def body(inner: Builder, formal: dict[str, Any]) -> list[Tensor]:
        return [ort.lookup(inner, formal["indices"], inside(weight, formal), dtype)]

    inputs = {"like": b.constant(np.zeros((), dtype)), "indices": indices, **weight_inputs(weight)}
    attrs = {**weight_attrs(weight), "bits": weight.bits}
    return call(b, "QuantGather", inputs, attrs, [dtype], body, weight.scale_type.name)[0]


def dequantize(b: Builder, weight: StoredWeight, dtype: np.dtype) -> Tensor:
    def body(inner: Builder, formal: dict[str, Any]) -> list[Tensor]:
        return [ort.dequantize(inner, inside(weight, formal), dtype)]

    inputs = {"like": b.constant(np.zeros((), dtype)), **weight_inputs(weight)}
    attrs = {**weight_attrs(weight), "bits": weight.bits}
    (matrix,) = call(b, "Dequantize", inputs, attrs, [dtype], body, weight.scale_type.name)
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
    (y,) = call(b, "QuantizeDequantize", {"X": x}, attrs, [dtype], portable)
    y.shape = x.shape
    return y
