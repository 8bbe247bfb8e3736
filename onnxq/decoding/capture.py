"""Whether a step's kernels can be replayed as a CUDA graph.

ONNX Runtime checks only where the nodes run. Some of its kernels wait for the device, which fails a
capture, and some read host memory that is gone by the replay, which gives wrong results. So only
ops known to do neither are captured.
"""

import onnx

_ARITHMETIC = "Add Cast Cos Div Erf Mul Neg Pow Reciprocal ReduceMean Sin Sqrt Sub"
_ACTIVATIONS = "FastGelu Gelu QuickGelu Relu Sigmoid Tanh"
_MOVES = "Gather GatherBlockQuantized Identity Reshape Slice Squeeze Transpose Unsqueeze"
_LAYERS = (
    "Gemm GroupQueryAttention LayerNormalization MatMul MatMulNBits RMSNormalization "
    "RotaryEmbedding SimplifiedLayerNormalization SkipLayerNormalization "
    "SkipSimplifiedLayerNormalization"
)
_REPLAYABLE = {*f"{_ARITHMETIC} {_ACTIVATIONS} {_MOVES} {_LAYERS}".split()}


def is_replayable(graph: onnx.GraphProto) -> bool:
    # Constants are folded, and arithmetic on shapes is done on the host, the same at every step.
    unchanging = {"", *(tensor.name for tensor in graph.initializer)}
    for node in graph.node:
        if node.op_type == "Shape" or unchanging.issuperset(node.input):
            unchanging.update(node.output)
        elif not (node.domain == "ai.onnxq" or node.op_type in _REPLAYABLE or _splits_evenly(node)):
            return False
    return True


def _splits_evenly(node: onnx.NodeProto) -> bool:
    """Any other split sends its sizes from the host."""
    has_sizes = len(node.input) > 1 or any(a.name == "split" for a in node.attribute)
    return node.op_type == "Split" and not has_sizes
