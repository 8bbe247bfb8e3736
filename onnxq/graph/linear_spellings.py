"""The ways in which a graph spells a linear: the MatMul of an activation by a weight."""

from dataclasses import dataclass
from typing import Any

from onnxq.graph.ir import Node
from onnxq.graph.ops import DOMAIN, MICROSOFT, READERS_OF_QUANTIZED_WEIGHTS


def is_quantized_op(node: Node) -> bool:
    return node.domain == DOMAIN or node.op in READERS_OF_QUANTIZED_WEIGHTS


@dataclass(frozen=True)
class Spelling:
    """A node read as: result = alpha · X·Wᵀ + beta · addend, with W as [N, K] and X as [..., K]."""

    rows_are_outputs: bool  # the weight operand is [N, K] rather than [K, N]
    transpose_input: bool = False  # X is the other operand with its last two axes swapped
    transpose_output: bool = False
    alpha: float = 1.0
    beta: float = 1.0
    has_addend: bool = False  # as input 2
    opaque: bool = False  # the node does more than this, so it must stay and read a float matrix
    # For an Einsum with a weight such as [width, heads, head size]: how many of its axes make up
    # the matrix's rows, and whether it is a plain MatMul once they and the input's are merged.
    row_axes: int | None = None
    plain_when_merged: bool = False


def spelling_of(node: Node, slot: int) -> Spelling | None:
    """How a node multiplies by its input `slot`, 0 or 1; None if it is no MatMul."""
    attrs = node.attrs
    if not all(isinstance(attrs.get(name, 1.0), float) for name in ("alpha", "beta")):
        return None
    if node.is_op("MatMul", "Gemm") or node.is_op("FusedMatMul", "FusedGemm", domain=MICROSOFT):
        opaque = node.op == "FusedGemm" or bool(
            attrs.get("transBatchA") or attrs.get("transBatchB")
        )
        return _matrix_linear(attrs, slot, has_addend=node.input(2) is not None, opaque=opaque)
    if node.is_op("Einsum") and len(node.inputs) == 2:
        return _einsum(attrs.get("equation", ""), slot)
    if node.is_op("Attention", "PackedAttention", domain=MICROSOFT) and slot == 1:
        return Spelling(rows_are_outputs=False, opaque=True)
    return None


def _matrix_linear(attrs: dict[str, Any], slot: int, has_addend: bool, opaque: bool) -> Spelling:
    trans_a, trans_b = bool(attrs.get("transA")), bool(attrs.get("transB"))
    on_left = slot == 0  # W·X is (Xᵀ·Wᵀ)ᵀ
    return Spelling(
        rows_are_outputs=not trans_a if on_left else trans_b,
        transpose_input=not trans_b if on_left else trans_a,
        transpose_output=on_left,
        alpha=attrs.get("alpha", 1.0),
        beta=attrs.get("beta", 1.0),
        has_addend=has_addend,
        opaque=opaque,
    )


def _einsum(equation: str, slot: int) -> Spelling | None:
    operands, arrow, result = equation.replace(" ", "").partition("->")
    terms = operands.split(",")
    if len(terms) != 2:
        return None
    weight, other = terms[slot], terms[1 - slot]
    if not arrow:
        once = sorted(c for c in operands if c.isalpha() and operands.count(c) == 1)
        result = ("..." if "..." in operands else "") + "".join(once)
    summed = "".join(c for c in weight if c in other and c not in result)
    kept = "".join(c for c in weight if c not in summed)
    if not summed or not weight.isalpha():
        return None
    letters = other.replace("...", "")
    is_matrix = weight in (summed + kept, kept + summed) and kept and set(kept).isdisjoint(other)
    is_plain = bool(
        is_matrix
        and len(set(letters + kept)) == len(letters + kept)
        and other.endswith(summed)
        and result == other.removesuffix(summed) + kept
    )
    by_rows = weight[-1] in summed
    if is_matrix and len(weight) > 2:
        row_axes = len(kept if by_rows else summed)
        return Spelling(by_rows, opaque=True, row_axes=row_axes, plain_when_merged=is_plain)
    return Spelling(by_rows, opaque=not is_plain)
