"""TensorRT's rules for a quantized graph. docs/targets.md gives their sources.

Each is checked on the nodes of the result, so it covers those that the model came with too.
"""

from collections.abc import Callable, Iterator, Sequence

import numpy as np
from onnx import TensorProto

from onnxq.errors import some
from onnxq.graph import Model, Node, Tensor, storage
from onnxq.graph.constants import stored_proto
from onnxq.graph.ir import producer

_INT4_BLOCK_SIZES = (64, 128)
_CODE_TYPES = ("int4", "int8", "float4_e2m1fn", "float8_e4m3fn")


def broken_rules(model: Model, signed_weights: Sequence[str], is_checkpoint: bool) -> Iterator[str]:
    """A warning for each rule that an edited model breaks.

    `signed_weights` names those with a scale of 0 or less, since their data is no longer at hand.
    A checkpoint's weights come ready-made, so no option changes their grid.
    """
    nodes = list(model.nodes())
    from_float = "For it, quantize the float model in place of this checkpoint"

    def where(is_broken: Callable[[Node], bool]) -> list[str]:
        return [node.name or node.op for node in nodes if is_broken(node)]

    def is_foreign(node: Node) -> bool:
        return bool(node.domain) and (node.domain, node.op, node.overload) not in model.functions

    rules = [
        (
            "refuses asymmetric grids",
            where(_is_asymmetric),
            from_float if is_checkpoint else "Use --symmetric and --act-symmetric",
        ),
        (
            "documents INT4 only with a block size of 64 or 128",
            where(_has_other_blocks),
            from_float if is_checkpoint else "For it, use --block-size 64",
        ),
        (
            "takes only positive scales, not zero or negative ones",
            signed_weights,
            from_float,
        ),
        (
            "has no INT16 or E5M2 pairs",
            where(_has_other_type),
            "Use --act-bits 8 or fewer, or --act-format e4m3",
        ),
        (
            "multiplies in 8 bits only where DequantizeLinear leads straight to the linear",
            where(_is_cut_off),
            "Use --calibration for static scales, and leave channel scales off",
        ),
        (
            "takes an INT8 constant only before DequantizeLinear",
            where(_casts_stored_int8),
            "For it, use --exclude filters, or --filters int8 for convolutions",
        ),
        (
            "parses Attention with one output only",
            where(_has_several_outputs),
            "For it, export the model with --no-cache",
        ),
        (
            "needs a plugin for each op outside standard ONNX",
            where(is_foreign),
            "Start from a model that has none",
        ),
    ]
    for rule, names, advice in rules:
        if names:
            yield f"TensorRT {rule} ({some(names, most=1)}). {advice}"


def _code_type(node: Node) -> str:
    """The name of the type that a DequantizeLinear reads; empty if it is none, or unknown."""
    if not node.is_op("DequantizeLinear"):
        return ""
    dtype = (node.input(2) or node.inputs[0]).dtype
    return "" if dtype is None else np.dtype(dtype).name


def _is_asymmetric(node: Node) -> bool:
    if _code_type(node).startswith("uint"):
        return True
    zeros = stored_proto(node.inputs[2]) if _code_type(node) and node.input(2) else None
    return zeros is not None and bool(storage.read(zeros).any())


def _has_other_type(node: Node) -> bool:
    return _code_type(node).removeprefix("u") not in ("", *_CODE_TYPES)


def _has_other_blocks(node: Node) -> bool:
    is_int4 = _code_type(node).endswith("int4")
    return is_int4 and node.attrs.get("block_size") not in _INT4_BLOCK_SIZES


def _is_cut_off(node: Node) -> bool:
    """Whether nodes of ours stand between a linear and its activation's DequantizeLinear."""
    return node.is_op("MatMul", "Gemm", "Einsum") and any(map(_follows_a_pair, node.inputs[:2]))


def _follows_a_pair(operand: Tensor) -> bool:
    direct = node = producer(operand)
    while node and node.source is None and node.inputs and node.op != "QuantizeLinear":
        node = producer(node.inputs[0])
    is_rounded = node is not None and node.op == "QuantizeLinear"
    return is_rounded and direct is not None and direct.op != "DequantizeLinear"


def _casts_stored_int8(node: Node) -> bool:
    stored = stored_proto(node.inputs[0]) if node.is_op("Cast") else None
    return stored is not None and stored.data_type == TensorProto.INT8


def _has_several_outputs(node: Node) -> bool:
    return node.is_op("Attention") and len(node.outputs) > 1
