"""Find the routers of a mixture of experts. They are tiny, and a slip sends a token elsewhere."""

from onnxq.graph import Product, Use
from onnxq.graph.matrices import WEIGHT_OPS
from onnxq.graph.products import MICROSOFT

_MOST_EXPERTS = 1024  # a wider product before a TopK is a head, whose best classes are picked
_MOST_STEPS = 24


def is_router(use: Use) -> bool:
    """Whether a product's scores choose among experts, with no other product on the way."""
    if not isinstance(use, Product) or use.n > _MOST_EXPERTS:
        return False
    pending = [use.output]
    for tensor in pending:
        for node in tensor.outputs:
            if node.is_op("MoE", "QMoE", domain=MICROSOFT) and node.input(1) is tensor:
                return True
            if node.is_op("TopK") and node.inputs[0] is tensor:
                return any(output.outputs for output in node.outputs[1:])  # the choice is acted on
            passes_scores = node.op not in (*WEIGHT_OPS, "Shape") and not node.domain
            if passes_scores and len(pending) < _MOST_STEPS:
                pending += [output for output in node.outputs if output not in pending]
    return False
