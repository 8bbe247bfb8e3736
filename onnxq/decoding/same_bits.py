"""When a token's result has the same bits, whatever else is in its run.

Batches, shared prefixes and lookup all put a token in other runs than a lone text would. A sum in
another order changes its last bit, and where activations are rounded to integers that grows until
it changes a reply. So each is used only as far as it changes no bit.
"""

from typing import Any, NamedTuple

from onnxq.decoding.step_graph import attention_nodes, is_ours
from onnxq.graph import Model, Node, ops
from onnxq.running import runtime
from onnxq.running.binding import MOST_STEP_TOKENS

_BY_TENSOR = ("DynamicQuantizeLinear", "DynamicQuantizeLSTM", "DynamicQuantizeMatMul")
_QUANTIZERS = ("QuantizeDequantize", "QuantizeLinear")
_INT8_ACCURACY_LEVEL = 4
# ONNX Runtime sums a lone row in another order in these. A trial can miss that by chance.
_OTHER_WHEN_ALONE = ("MatMulBnb4", "MatMulNBits", "MoE", "QMoE")


class SameBits(NamedTuple):
    """What a graph needs for that. The defaults suit one whose last bits do no harm."""

    shortest_chunk: int = 1  # a prompt of this many tokens or more is read in no shorter run
    shares_whole_chunks: bool = False  # a prefix is shared only if the very same runs would read it
    proves_batches: bool = False  # rows share a run only if that gives the bits of a lone step
    runs_rows_apart: bool = False  # a run of several rows is known not to
    has_passes: bool = False  # whether a few tokens in one run may get the bits of a step for each


def same_bits(model: Model, session: Any) -> SameBits:
    nodes, attention = list(model.nodes()), attention_nodes(model)
    if any(map(_mixes_rows, nodes)):
        return SameBits(shares_whole_chunks=True, runs_rows_apart=True)
    has_our_attention = bool(attention) and is_ours(model)
    differs_alone = any(node.op in _OTHER_WHEN_ALONE for node in nodes)
    is_causal = all(node.attrs.get("causal") for node in attention)
    has_passes = has_our_attention and is_causal and not differs_alone
    if runtime.device_of(session).kind != "cpu":
        # CUDA picks its kernels by the count of rows, and rounds no activation to 8 bits.
        uses_cublas = any(node.op in ("Gemm", "MatMul") for node in nodes)
        return SameBits(has_passes=has_passes and not uses_cublas)
    rounds = any(map(_rounds_activations, nodes))
    cuts_anywhere = has_our_attention and not differs_alone
    return SameBits(
        shortest_chunk=MOST_STEP_TOKENS + 1 if cuts_anywhere else 1,
        shares_whole_chunks=rounds and not cuts_anywhere,
        proves_batches=rounds,
        runs_rows_apart=rounds and differs_alone,
        has_passes=has_passes,
    )


def _mixes_rows(node: Node) -> bool:
    """One scale serves the whole tensor, or the noise goes by the place in it."""
    if node.is_op("QuantizeDequantize", domain=ops.DOMAIN):
        return node.attrs.get("scope") == "tensor" or bool(node.attrs.get("stochastic"))
    return node.op in _BY_TENSOR


def _rounds_activations(node: Node) -> bool:
    if node.is_op(*ops.OUR_MATMULS, "ExpertMatMul", domain=ops.DOMAIN):
        return node.attrs.get("compute", "int8") == "int8"
    return node.op in _QUANTIZERS or node.attrs.get("accuracy_level") == _INT8_ACCURACY_LEVEL
