"""Whether a step's kernels can be replayed as a CUDA graph.

ONNX Runtime checks only where the nodes run. Some of its kernels wait for the device, which fails a
capture, and some read host memory that is gone by the replay, which gives wrong results. So only
ops known to do neither are captured.
"""

from onnxq.graph import Model, Node, Tensor, ops

_ARITHMETIC = "Add Cast Cos Div Erf Mul Neg Pow Reciprocal ReduceMean Sin Sqrt Sub Where"
_ACTIVATIONS = "FastGelu Gelu QuickGelu Relu Sigmoid Tanh"
_MOVES = "Gather GatherBlockQuantized Identity Reshape Slice Squeeze Transpose Unsqueeze"
_LAYERS = (
    "Gemm GroupQueryAttention LayerNormalization MatMul MatMulNBits RMSNormalization "
    "RotaryEmbedding SimplifiedLayerNormalization SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization"
)
_REPLAYABLE = {*f"{_ARITHMETIC} {_ACTIVATIONS} {_MOVES} {_LAYERS}".split()}
# This optimizer would turn Slices, which can be replayed, into an uneven Split, which cannot.
SLICE_FUSION = "GatherSliceToSplitFusion"


def is_replayable(model: Model) -> bool:
    # Constants are folded, and arithmetic on shapes is done on the host, the same at every step.
    unchanging: set[Tensor] = set(model.graph.initializers)
    for node in model.graph.nodes:
        if node.is_op("Shape") or unchanging.issuperset(t for t in node.inputs if t.name):
            unchanging.update(node.outputs)
        elif not (node.domain == ops.DOMAIN or node.op in _REPLAYABLE or _splits_evenly(node)):
            return False
    return True


def _splits_evenly(node: Node) -> bool:
    """Any other split sends its sizes from the host."""
    return node.is_op("Split") and not node.input(1) and "split" not in node.attrs
