"""The one table of facts about ops.

The sets hold op types, for `node.is_op(*VIEWS)`. Where a family spans domains, as norms and
attention do, the set has (domain, op type) pairs, for `node.key in NORMS`.
"""

from typing import Literal, NamedTuple

DOMAIN = "ai.onnxq"
MICROSOFT = "com.microsoft"

# Each of these four takes its values from input 0. Any other input is a shape, an index or a type.
RESHAPES = frozenset({"Flatten", "Reshape", "Squeeze", "Unsqueeze"})
CASTS = frozenset({"Cast", "CastLike"})
REARRANGEMENTS = frozenset({"Expand", "Tile", "Transpose"})  # reorder or repeat all of the values
CUTS = frozenset({"Gather", "Slice", "Split"})  # take some of them

VIEWS = RESHAPES | {"Identity"}  # the same values in the same order
SHAPE_READERS = frozenset({"Shape", "Size"})  # read none of their input's values

ACTIVATIONS = frozenset(
    {
        *("Celu", "Elu", "Erf", "Exp", "Gelu", "HardSigmoid", "HardSwish", "LeakyRelu", "Mish"),
        *("PRelu", "Relu", "Selu", "Sigmoid", "Softplus", "Softsign", "Swish", "Tanh"),
        *("BiasGelu", "FastGelu", "QuickGelu"),  # in com.microsoft
    }
)
# Each value of the result depends only on the inputs' values at that place, after broadcasting.
ELEMENTWISE = ACTIVATIONS | {
    *("Abs", "Add", "Cast", "Clip", "Cos", "Div", "Identity", "Log", "Max", "Min", "Mul", "Neg"),
    *("Pow", "Reciprocal", "Sin", "Sqrt", "Sub", "Sum", "Where"),
}
# Dropout draws numbers only when its `training_mode` input is true.
RANDOM = frozenset(
    {
        *("Bernoulli", "Dropout", "Multinomial"),
        *("RandomNormal", "RandomNormalLike", "RandomUniform", "RandomUniformLike"),
    }
)
CONTROL_FLOW = frozenset({"If", "Loop", "Scan"})
CONVOLUTIONS = frozenset({"Conv", "ConvTranspose", "DeformConv", "FusedConv"})
RECURRENT = frozenset({"GRU", "LSTM", "RNN"})

# The first input whose values the result's shape depends on. All later ones count too.
SHAPING_INPUTS = {
    **dict.fromkeys(("ConstantOfShape", "Range"), 0),
    **dict.fromkeys(("Expand", "Pad", "Reshape", "Resize", "Slice", "Split", "Tile"), 1),
    **dict.fromkeys(("Squeeze", "Unsqueeze", "ReduceMax", "ReduceMean", "ReduceSum"), 1),
    **dict.fromkeys(("ReduceL2", "ReduceMin", "ReduceProd"), 1),
}


class NormOp(NamedTuple):
    """What a norm node computes, and which of its inputs holds what."""

    kind: Literal["rms", "layer"]
    gain: int
    shift: int | None
    epsilon: float  # if the attribute is absent
    skip: bool = False  # it normalizes the sum of inputs 0 and 1, and gives that sum as output 3
    bias: int | None = None  # one more term of that sum


NORMS = {
    ("", "RMSNormalization"): NormOp("rms", 1, None, 1e-5),
    ("", "SimplifiedLayerNormalization"): NormOp("rms", 1, None, 1e-5),
    ("", "LayerNormalization"): NormOp("layer", 1, 2, 1e-5),
    (MICROSOFT, "SkipSimplifiedLayerNormalization"): NormOp("rms", 2, None, 1e-12, True, 3),
    (MICROSOFT, "SkipLayerNormalization"): NormOp("layer", 2, 3, 1e-12, True, 4),
}

# The ops that take a projected query, key and value, each with the input that holds their bias.
ATTENTION = {
    ("", "Attention"): None,
    (DOMAIN, "Attention"): None,
    (DOMAIN, "CrossAttention"): None,
    (MICROSOFT, "GroupQueryAttention"): None,
    (MICROSOFT, "SparseAttention"): None,
    (MICROSOFT, "PagedAttention"): None,
    (MICROSOFT, "MultiHeadAttention"): 3,
    (MICROSOFT, "PackedMultiHeadAttention"): 3,
    (MICROSOFT, "DecoderMaskedMultiHeadAttention"): 10,
}

OUR_MATMULS = ("Int4MatMul", "Int8MatMul", "QuantMatMul")
QUANTIZED_MATMULS = frozenset({*((DOMAIN, op) for op in OUR_MATMULS), (MICROSOFT, "MatMulNBits")})
RESIDUAL_INPUT = 5  # of our MatMuls
DEQUANTIZERS = frozenset({"Dequantize", "DequantizeLinear", "GatherBlockQuantized", "QuantGather"})
# Beside our own, whatever their domain.
READERS_OF_QUANTIZED_WEIGHTS = frozenset(
    {
        *("ConvInteger", "DequantizeLinear", "DynamicQuantizeMatMul", "GatherBlockQuantized"),
        *("MatMulBnb4", "MatMulInteger", "MatMulIntegerToFloat", "MatMulNBits", "QAttention"),
        *("QGemm", "QLinearConv", "QLinearMatMul", "QMoE"),
    }
)
