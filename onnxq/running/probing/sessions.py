"""Open a loaded model, or part of one, whatever its size and float type.

NumPy has no bfloat16, and ONNX Runtime few CPU kernels for it, so it is widened to float32.
"""

import tempfile
import weakref
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np
import onnx
from onnx import TensorProto, numpy_helper

from onnxq.graph import Model, storage
from onnxq.graph.save import Store, save_proto, store_at
from onnxq.model.interface import Interface
from onnxq.running import runtime

_MOST_INLINE_BYTES = 1 << 30  # a proto holds 2 GB at most
_TYPE_ATTRIBUTES = ("to", "dtype", "output_dtype")


def widened(value: Any) -> Any:
    is_bfloat16 = isinstance(value, np.ndarray) and value.dtype == ml_dtypes.bfloat16
    return value.astype(np.float32) if is_bfloat16 else value


def _has_bfloat16(proto: onnx.ModelProto) -> bool:
    stored = (tensor.data_type for tensor, _ in storage.stored_tensors(proto))
    return TensorProto.BFLOAT16 in stored or any(_bfloat16_fields(proto))


def open_model(model: Model, provider: str = "cpu", options: Any = None) -> tuple[Any, Interface]:
    """A session of the whole model, and its ports, which on a CPU may have been widened."""
    if model.path and (provider != "cpu" or not _has_bfloat16(model.proto)):
        return runtime.session(model.path, provider, options=options), Interface(model.proto.graph)
    proto = onnx.ModelProto()
    proto.CopyFrom(model.proto)
    session = open_loaded(proto, provider, options)
    return session, Interface(proto.graph)


def open_loaded(proto: onnx.ModelProto, provider: str, options: Any = None) -> Any:
    """A session of a proto whose external tensors are as `load` leaves them. Changes the proto."""
    _widen(proto)
    size = sum(storage.byte_size(tensor) for tensor, _ in storage.stored_tensors(proto))
    if size <= _MOST_INLINE_BYTES:
        Store().adopt(proto)
        return runtime.session(proto, provider, options=options)
    scratch = tempfile.TemporaryDirectory(prefix="onnxq-", ignore_cleanup_errors=True)
    with ExitStack() as undo:
        folder = Path(undo.enter_context(scratch))
        with store_at(folder / "data") as data:
            data.adopt(proto)
        save_proto(proto, folder / "model.onnx")
        session = runtime.session(folder / "model.onnx", provider, options=options)
        weakref.finalize(session, undo.pop_all().close)  # the session maps the data file
    return session


def _widen(proto: onnx.ModelProto) -> None:
    for tensor, _ in storage.stored_tensors(proto):
        if tensor.data_type == TensorProto.BFLOAT16:
            tensor.CopyFrom(numpy_helper.from_array(widened(storage.read(tensor)), tensor.name))
    for message, field in _bfloat16_fields(proto):
        setattr(message, field, TensorProto.FLOAT)


def _bfloat16_fields(proto: onnx.ModelProto) -> Iterator[tuple[Any, str]]:
    """Each declaration and attribute that names the type."""
    nodes = [n for body in (proto.graph, *proto.functions) for n in storage.all_nodes(body.node)]
    graphs = [proto.graph, *(graph for node in nodes for graph in storage.subgraphs(node))]
    values = [v for graph in graphs for v in (*graph.input, *graph.output, *graph.value_info)]
    values += [value for function in proto.functions for value in function.value_info]
    for value in values:
        for kind in (value.type, value.type.sequence_type.elem_type):
            if kind.tensor_type.elem_type == TensorProto.BFLOAT16:
                yield kind.tensor_type, "elem_type"
    for attribute in (attribute for node in nodes for attribute in node.attribute):
        if attribute.name in _TYPE_ATTRIBUTES and attribute.i == TensorProto.BFLOAT16:
            yield attribute, "i"
