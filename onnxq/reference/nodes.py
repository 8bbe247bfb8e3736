"""From a node's inputs and attributes to the function for its op."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from onnxq.errors import check_choice
from onnxq.reference.arithmetic import normalize
from onnxq.reference.decoding import attention, cross_attention, greedy
from onnxq.reference.rounding import quantize_dequantize
from onnxq.reference.weights import dequantize, expert_matmul, gather, matmul

_PRODUCTS = ("Int4MatMul", "Int8MatMul", "QuantMatMul", "ExpertMatMul")
_ATTENTIONS = ("Attention", "CrossAttention")
_OPS = (*_PRODUCTS, "QuantGather", "Dequantize", "QuantizeDequantize", *_ATTENTIONS, "Greedy")


def run(
    op_type: str, inputs: Sequence[torch.Tensor | None], attributes: Mapping[str, Any]
) -> list[torch.Tensor]:
    """The outputs of one node, given its inputs in order (None where absent) and attributes."""
    given: list[Any] = list(inputs)
    options: dict[str, Any] = {
        name: v.decode() if isinstance(v, bytes) else v for name, v in attributes.items()
    }
    check_choice("the op", op_type, _OPS)
    if op_type == "QuantizeDequantize":
        return [quantize_dequantize(*given, **options)]
    if op_type == "Attention":
        options.pop("compute", None)  # it only allows a kernel to round
        return attention(*given, **options)
    if op_type == "CrossAttention":
        return [cross_attention(*given, **options)]
    if op_type == "Greedy":
        return [greedy(*given)]
    if op_type in ("QuantGather", "Dequantize"):
        like, *rest = given
        function = gather if op_type == "QuantGather" else dequantize
        return [function(*rest, k=options["K"], bits=options["bits"]).to(like.dtype)]
    if op_type == "ExpertMatMul":
        settings = options.keys() & {"experts", "bits", "compute", "gate"}
        return [expert_matmul(*given, **{name: options[name] for name in settings})]
    options.setdefault("bits", 4 if op_type == "Int4MatMul" else 8)
    settings = options.keys() & {"bits", "compute", "gate", "activation", "norm", "epsilon"}
    product = matmul(*given, **{name: options[name] for name in settings})
    outputs = list(product.split(list(options.get("split", product.shape[-1:])), dim=-1))
    if options.get("normed"):
        a, gain, shift = given[0], *(*given[6:], None, None)[:2]
        norm, epsilon = options.get("norm", ""), options.get("epsilon", 1e-5)
        outputs.append(normalize(a.double(), norm, epsilon, gain, shift).to(a.dtype))
    return outputs
