"""Put QuantizeLinear and DequantizeLinear around the integer ops, as a runtime fuses them.

    float → Mul → Q → DQ → Conv → Q → DQ → Add → Q → DQ → Conv → Q → DQ → Mul → float

Between the two Muls, every channel carries its factor, so the tensors there have new names.
"""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from onnxq.graph import Model, Tensor, Variable, ops
from onnxq.graph.edit import Builder, take_over
from onnxq.graph.save import Store
from onnxq.quant import QuantizedWeight
from onnxq.quant.static_grid import StaticGrid
from onnxq.rewriter.plan import Plan, WeightJob
from onnxq.rewriter.plan.records import IntegerOp
from onnxq.rewriter.targets.protocol import add_initializer

_LARGEST_BIAS = 2**30  # in steps; the products are added to it in 32 bits


class FittedConv(NamedTuple):
    weight: QuantizedWeight  # for an input that carries its factors, and an output that does not
    shift: np.ndarray  # to add to the bias


class FittedOps(NamedTuple):
    grids: Mapping[Tensor, StaticGrid]
    convs: Mapping[WeightJob, FittedConv]


class _Codes(NamedTuple):
    """The operands of a DequantizeLinear."""

    values: Tensor
    step: Tensor
    zero: Tensor


class _Layout(NamedTuple):
    dtype: np.dtype
    rank: int


def write_integer_ops(model: Model, plan: Plan, fitted: FittedOps, data: Store) -> None:
    codes: dict[Tensor, _Codes] = {}
    layouts: dict[Tensor, _Layout] = {}
    for op in plan.integer_ops:
        layout = layouts[op.output] = _layout(op, layouts)
        b = Builder(model, model.graph, f"{op.output.name}/int8")
        for slot, tensor in enumerate(op.inputs):
            if tensor not in codes:
                entry = Builder(model, model.graph, f"{tensor.name}/int8")
                codes[tensor] = _from_float(entry, tensor, layout, fitted.grids[tensor])
            op.node.inputs[slot] = b.op("DequantizeLinear", *codes[tensor])
        if op.job:
            op.node.inputs = [op.node.inputs[0], *_weight_and_bias(b, data, op, plan, fitted)]
        codes[op.output] = _result(b, op, fitted.grids[op.output])

    for tensor, layout in layouts.items():
        for reader in [node for node in tensor.outputs if node.is_op(*ops.SHAPE_READERS)]:
            reader.inputs[0] = codes[tensor].values
        if tensor.outputs or tensor.is_output:
            b = Builder(model, model.graph, f"{tensor.name}/int8")
            take_over(_to_float(b, codes[tensor], layout, fitted.grids[tensor]), tensor)


def _layout(op: IntegerOp, layouts: Mapping[Tensor, _Layout]) -> _Layout:
    if op.job:
        use = op.job.uses[0]
        return _Layout(np.dtype(use.dtype), len(use.shape))
    return next(layouts[tensor] for tensor in op.inputs if tensor in layouts)


def _along_channels(vector: np.ndarray, layout: _Layout) -> np.ndarray:
    return vector.astype(np.float32).reshape(1, -1, *[1] * (layout.rank - 2))


def _quantize(b: Builder, x: Tensor, grid: StaticGrid) -> _Codes:
    step, zero = b.constant(np.array(grid.step)), b.constant(np.array(grid.zero))
    return _Codes(b.op("QuantizeLinear", x, step, zero), step, zero)


def _from_float(b: Builder, x: Tensor, layout: _Layout, grid: StaticGrid) -> _Codes:
    x = b.cast(x, layout.dtype, np.float32)  # the integer kernels take no other type of scale
    if (grid.factors != 1).any():
        x = b.op("Mul", x, _along_channels(grid.factors, layout))
    return _quantize(b, x, grid)


def _to_float(b: Builder, codes: _Codes, layout: _Layout, grid: StaticGrid) -> Tensor:
    # The Mul stays where the factors are 1. ONNX Runtime would quantize a float Conv that reads
    # a DequantizeLinear by itself, with one scale, and with sums that can saturate.
    x = b.op("Mul", b.op("DequantizeLinear", *codes), _along_channels(1 / grid.factors, layout))
    return b.cast(x, np.float32, layout.dtype)


def _result(b: Builder, op: IntegerOp, grid: StaticGrid) -> _Codes:
    """The grid's ends do a rectifier's work, but for the lower end of a symmetric grid."""
    if op.result.rectifier:
        op.result.rectifier.detach()
    op.node.outputs[0] = Variable(b.fresh_name(op.node.op))
    codes = _quantize(b, op.node.outputs[0], grid)
    if op.result.rectifier and grid.zero.dtype == np.int8:
        # After a pair of its own, since ONNX Runtime fuses no Conv that a Relu parts from its pair.
        codes = _quantize(b, b.op("Relu", b.op("DequantizeLinear", *codes)), grid)
    return codes


def _weight_and_bias(
    b: Builder, data: Store, op: IntegerOp, plan: Plan, fitted: FittedOps
) -> tuple[Tensor, Tensor]:
    assert op.job
    weight, bias = fitted.convs[op.job]
    if op.node.input(2):
        bias = bias + plan.model.constants.value(op.node.inputs[2]).astype(np.float64)
    input_step, output = fitted.grids[op.inputs[0]].step, fitted.grids[op.output]
    bias = bias * output.factors
    levels = weight.unpacked_codes().astype(np.int16) - weight.packing.middle
    scales = weight.scales.ravel() * output.factors

    # A channel with next to no weights needs a coarser scale, for its bias to fit. Even one with
    # none at all has a positive scale.
    least = np.maximum(np.abs(bias), output.step) / _LARGEST_BIAS / input_step
    steps = np.maximum(scales, least).astype(np.float32)
    levels = np.rint(levels * (scales / steps).astype(np.float32)[:, None]).astype(np.int8)

    def dequantized(word: str, values: np.ndarray, steps: np.ndarray) -> Tensor:
        stored = add_initializer(b, data, word, values)
        # ONNX Runtime fuses no weight without zero points, and standard ONNX gives INT32 none.
        zeros = np.zeros(len(values), np.int8) if values.dtype == np.int8 else None
        return b.op("DequantizeLinear", stored, steps, zeros, axis=0)

    filters = dequantized("weight", levels.reshape(op.job.uses[0].shape), steps)
    if plan.settings.target.FOLLOWS_TENSORRT:  # which dequantizes no INT32
        return filters, b.constant(bias.astype(np.float32))
    bias_steps = input_step * steps
    return filters, dequantized("bias", np.rint(bias / bias_steps).astype(np.int32), bias_steps)
