"""The library's C entry point (custom_ops/include/onnxq.h) through ctypes."""

import ctypes
import os
from ctypes import (
    byref,
    c_char_p,
    c_float,
    c_int32,
    c_int64,
    c_size_t,
    c_uint32,
    c_uint64,
    c_void_p,
)
from typing import Any

from onnxq.errors import CheckFailed, InputError

# Each name's position is its value in C.
DEVICES = ("cpu", "cuda")
COMPUTES = ("int8", "float")
GATES = ("", "silu", "gelu", "gelu_tanh", "relu")
FORMATS = ("int", "e4m3", "e5m2")
GRIDS = ("standard", "deepspeed")
NORMS = ("", "rms", "layer")
CACHES = ("", "float16", "int8")

# Our Attention gives up to this many new tokens the bits of a step for each. To more it gives a
# prompt's bits, which on the CPU do not depend on where the prompt is cut.
MOST_STEP_TOKENS = 8


def _fields(*groups: tuple[Any, str]) -> list[tuple[str, Any]]:
    return [(name, kind) for kind, names in groups for name in names.split()]


class _Sized(ctypes.Structure):
    """A struct that starts with its own size, as all of them do."""

    _fields_ = _fields((c_size_t, "size"))

    def __init__(self, *values: Any, **named: Any) -> None:
        super().__init__(ctypes.sizeof(self), *values, **named)


class Weight(_Sized):
    _fields_ = _fields(
        (c_void_p, "codes scales zeros"), (c_int64, "n k"), (c_int32, "bits block_size scale_type")
    )


class QuantMatMul(_Sized):
    _fields_ = _fields(
        (Weight, "weight"),
        (c_void_p, "a bias residual"),
        (c_void_p * 3, "outputs"),
        (c_int64 * 3, "widths"),
        (c_int64, "m"),
        (c_int32, "type compute gate activation"),
        (c_void_p, "gain shift normed"),
        (c_int32, "norm"),
        (c_float, "epsilon"),
        (c_int32, "constant_weight"),
    )


class Gather(_Sized):
    _fields_ = _fields(
        (Weight, "weight"),
        (c_void_p, "indices output"),
        (c_int64, "count"),
        (c_int32, "index_bytes type"),
    )


class Round(_Sized):
    _fields_ = _fields(
        (c_void_p, "input output"),
        (c_int64, "rows columns group_size"),
        (c_uint64, "seed"),
        (c_uint32, "site"),
        (c_int32, "bits asymmetric stochastic type format grid"),
    )


class ExpertMatMul(_Sized):
    _fields_ = _fields(
        (Weight, "weight"),
        (c_void_p, "a chosen bias weights output"),
        (c_int64, "tokens choices experts"),
        (c_int32, "per_choice type compute gate"),
    )


class Attention(_Sized):
    _fields_ = _fields(
        (c_void_p, "query key value"),
        (c_int64, "query_stride key_stride value_stride"),
        (c_void_p, "output past_key past_value present_key present_value"),
        (c_int64, "past_slots present_slots"),
        (c_void_p, "last mask bias"),
        (c_int64 * 3, "bias_strides"),
        (c_void_p, "cos sin positions"),
        (c_int64, "rope_rows rope_batch_stride"),
        (c_void_p, "query_gain key_gain"),
        (c_int64, "batch tokens total window"),
        (c_int32, "heads kv_heads head_size rotary_size mask_bytes"),
        (c_int32, "causal interleaved rope_per_token"),
        (c_float, "scale softcap epsilon"),
        (c_int32, "type cache"),
        (c_void_p, "sinks"),
        (c_int32, "cross compute_int16"),
    )


class Greedy(_Sized):
    _fields_ = _fields((c_void_p, "logits output"), (c_int64, "rows columns"), (c_int32, "type"))


class Context(_Sized):
    _fields_ = _fields(
        (c_int32, "device threads"), (c_void_p, "stream workspace"), (c_size_t, "workspace_bytes")
    )


Op = Gather | Round | QuantMatMul | Attention | Greedy | ExpertMatMul
_FUNCTIONS = {
    Gather: "onnxq_gather",
    Round: "onnxq_round",
    QuantMatMul: "onnxq_quant_matmul",
    Attention: "onnxq_attention",
    Greedy: "onnxq_greedy",
    ExpertMatMul: "onnxq_expert_matmul",
}


class KernelError(CheckFailed):
    """The library refused its arguments, or could not run them."""


class Library:
    """A build of the op library: the installed one, or an emulated or sanitized one."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        try:
            self._library = ctypes.CDLL(os.path.abspath(path))
        except OSError as error:
            raise InputError(f"the op library does not load: {error}") from error
        if not hasattr(self._library, "onnxq_instruction_set"):
            raise InputError(f"{path} is not onnxq's op library")

    def call(self, function: str, *arguments: Any) -> None:
        """Call a function that returns null or the text of an error."""
        entry = getattr(self._library, function)
        entry.restype = c_char_p
        if error := entry(*arguments):
            raise KernelError(error.decode(errors="replace"))

    def run(self, op: Op, context: Context) -> None:
        self.call(_FUNCTIONS[type(op)], byref(op), byref(context))

    def workspace_bytes(self, op: Op) -> int:
        """What the op needs on CUDA."""
        size = c_size_t()
        if not isinstance(op, Gather | Greedy):
            self.call(f"{_FUNCTIONS[type(op)]}_workspace", byref(op), byref(size))
        return size.value

    def instruction_set(self) -> str:
        return self._text("onnxq_instruction_set")

    def cuda_architectures(self) -> list[str]:
        return self._text("onnxq_cuda_architectures").split()

    def trust_cuda_kernels(self, device: int, kernels: str) -> None:
        """From now on that card runs that kernel set, unless ONNXQ_CUDA_KERNELS asks for less."""
        self.call("onnxq_cuda_trust", device, kernels.encode())

    def _text(self, function: str) -> str:
        text = c_char_p()
        self.call(function, byref(text))
        return (text.value or b"").decode()
