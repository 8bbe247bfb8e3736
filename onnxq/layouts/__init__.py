"""The 4-bit packings of other projects, and TurboMind's operations on them. See docs/layouts.md.

K is input features, N output features and G the number of blocks along K.
"""

from onnxq.layouts.nibbles import AWQ_ORDER, IN_SEQUENCE, pack_nibbles, unpack_nibbles
from onnxq.layouts.packings import (
    Unpacked,
    pack_awq,
    pack_compressed_tensors,
    pack_gptq,
    pack_matmul_nbits,
    unpack_awq,
    unpack_compressed_tensors,
    unpack_gptq,
    unpack_matmul_nbits,
)
from onnxq.layouts.turbomind import (
    convert_s4_k_m8,
    dequantize_s4,
    fuse_w1_w3_s4_k_m8,
    pack_fragments,
    reformat_s4_k8_m,
    reformat_s4_k_m8,
    transpose_qk_s4_k_m8_hf,
    unpack_fragments,
)

__all__ = [
    "AWQ_ORDER",
    "IN_SEQUENCE",
    "Unpacked",
    "convert_s4_k_m8",
    "dequantize_s4",
    "fuse_w1_w3_s4_k_m8",
    "pack_awq",
    "pack_compressed_tensors",
    "pack_fragments",
    "pack_gptq",
    "pack_matmul_nbits",
    "pack_nibbles",
    "reformat_s4_k8_m",
    "reformat_s4_k_m8",
    "transpose_qk_s4_k_m8_hf",
    "unpack_awq",
    "unpack_compressed_tensors",
    "unpack_fragments",
    "unpack_gptq",
    "unpack_matmul_nbits",
    "unpack_nibbles",
]
