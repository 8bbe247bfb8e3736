"""Where a tensor's bytes are, whether they are all there, and reading them."""

import math
import os
from collections.abc import Iterable, Iterator
from functools import cache
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import NamedTuple

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxq.errors import InputError
from onnxq.graph.limits import MAX_TENSOR_ELEMENTS

_PACKED_BITS = {"INT4": 4, "UINT4": 4, "FLOAT4E2M1": 4, "INT2": 2, "UINT2": 2}
_PACKED_BITS |= {"FLOAT6E2M3": 6, "FLOAT6E3M2": 6}
_MAP_FROM_BYTES = 1 << 20  # smaller tensors are read, as each mapping holds a file descriptor
_COPY_CHUNK = 1 << 24


class Extent(NamedTuple):
    location: str
    offset: int
    length: int


@cache
def numpy_type(data_type: int) -> np.dtype | None:
    try:
        return helper.tensor_dtype_to_np_dtype(data_type)
    except KeyError:
        return None


@cache
def _element_bits(data_type: int) -> int | None:
    dtype = numpy_type(data_type)
    if dtype is None or data_type == TensorProto.STRING:
        return None
    return _PACKED_BITS.get(TensorProto.DataType.Name(data_type), 8 * dtype.itemsize)


def byte_size(tensor: TensorProto) -> int:
    """The bytes that the values take as raw data; 0 for strings and unknown types."""
    return -(-math.prod(tensor.dims) * (_element_bits(tensor.data_type) or 0) // 8)


def is_external(tensor: TensorProto) -> bool:
    return tensor.data_location == TensorProto.EXTERNAL


def extent(tensor: TensorProto) -> Extent:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    try:
        offset = int(entries.get("offset") or 0)
        length = int(entries.get("length") or 0) or byte_size(tensor)
    except ValueError:
        offset = length = -1
    if offset < 0 or length < 0:
        raise InputError(f"tensor '{tensor.name}' has a bad data offset or length")
    return Extent(entries.get("location", ""), offset, length)


def point_at(tensor: TensorProto, where: Extent) -> None:
    """Make a tensor refer to bytes in a file."""
    tensor.ClearField("raw_data")
    tensor.ClearField("external_data")
    tensor.data_location = TensorProto.EXTERNAL
    for key, value in zip(Extent._fields, where, strict=True):
        tensor.external_data.add(key=key, value=str(value))


def hold_inline(tensor: TensorProto) -> None:
    """Bring an external tensor's bytes into the proto."""
    tensor.raw_data = b"".join(raw_chunks(tensor))
    tensor.ClearField("external_data")
    tensor.ClearField("data_location")


def path_text(path: Path) -> str:
    """A path as text that a proto can hold, even if the name on disk is not UTF-8."""
    return os.fsencode(path).decode("latin-1")


def _path(location: str) -> str:
    return os.fsdecode(location.encode("latin-1"))


def resolve_location(tensor: TensorProto, folder: Path) -> Path:
    """The data file of a tensor, as the model names it. Symbolic links may lead anywhere."""
    location = extent(tensor).location
    if not isinstance(location, str) or not location or "\0" in location:
        raise InputError(f"tensor '{tensor.name}' is external but names no usable data file")
    if PureWindowsPath(location).anchor:
        raise InputError(f"tensor '{tensor.name}' has the absolute data location '{location}'")
    normal = os.path.normpath(location.replace("\\", "/"))
    if PurePosixPath(normal).parts[:1] == ("..",):
        raise InputError(
            f"tensor '{tensor.name}' has the data location '{location}', outside the model's folder"
        )
    return folder / normal


def check_size(tensor: TensorProto) -> None:
    """Refuse dimensions that are absurd, or that the stored values do not fill."""
    dims = list(tensor.dims)
    count = math.prod(dims)
    if min(dims, default=0) < 0:
        raise InputError(f"tensor '{tensor.name}' has negative dimensions {dims}")
    if count > MAX_TENSOR_ELEMENTS:
        raise InputError(
            f"tensor '{tensor.name}' has dimensions {dims}, "
            f"over the limit of {MAX_TENSOR_ELEMENTS:,} elements"
        )
    bits = _element_bits(tensor.data_type)
    if bits is None or tensor.HasField("segment"):
        return
    unit, needed = "bytes", byte_size(tensor)
    if is_external(tensor):
        stored = extent(tensor).length
    elif tensor.HasField("raw_data"):
        stored = len(tensor.raw_data)
    elif bits >= 8:
        is_complex = tensor.data_type in (TensorProto.COMPLEX64, TensorProto.COMPLEX128)
        unit, needed = "values", count * (2 if is_complex else 1)
        stored = len(getattr(tensor, helper.tensor_dtype_to_field(tensor.data_type)))
    else:
        return
    if stored != needed:
        raise InputError(
            f"tensor '{tensor.name}' has dimensions {dims}, which need {needed:,} {unit}, "
            f"but its data holds {stored:,}"
        )


def read(tensor: TensorProto) -> np.ndarray:
    """A tensor's values, read-only. Large external ones are mapped, not copied."""
    if not is_external(tensor):
        try:
            return numpy_helper.to_array(tensor)
        except (KeyError, TypeError, ValueError) as error:
            raise InputError(f"the values of tensor '{tensor.name}' cannot be read") from error
    location, offset, length = extent(tensor)
    if length < _MAP_FROM_BYTES or (_element_bits(tensor.data_type) or 0) < 8:
        inline = TensorProto()
        inline.CopyFrom(tensor)
        hold_inline(inline)
        return read(inline)
    mapped = np.memmap(_path(location), np.uint8, "r", offset, (length,))
    dtype = helper.tensor_dtype_to_np_dtype(tensor.data_type)
    return np.asarray(mapped).view(dtype).reshape(tuple(tensor.dims))


def raw_chunks(tensor: TensorProto) -> Iterator[bytes]:
    """The bytes of a raw or external tensor, a piece at a time."""
    if not is_external(tensor):
        yield tensor.raw_data
        return
    location, offset, remaining = extent(tensor)
    with open(_path(location), "rb") as file:
        file.seek(offset)
        while remaining:
            chunk = file.read(min(remaining, _COPY_CHUNK))
            if not chunk:
                raise InputError(f"data file {_path(location)} ends inside '{tensor.name}'")
            remaining -= len(chunk)
            yield chunk


def subgraphs(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    for attribute in node.attribute:
        if attribute.HasField("g"):
            yield attribute.g
        yield from attribute.graphs


def all_nodes(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    """The given nodes and those of their subgraphs."""
    for node in nodes:
        yield node
        for graph in subgraphs(node):
            yield from all_nodes(graph.node)


def stored_tensors(
    holder: onnx.ModelProto | onnx.GraphProto | onnx.FunctionProto,
) -> Iterator[tuple[TensorProto, bool]]:
    """Every tensor at any depth, and whether runtimes accept that one as external data."""
    if isinstance(holder, onnx.ModelProto):
        training = [
            g for info in holder.training_info for g in (info.initialization, info.algorithm)
        ]
        for part in (holder.graph, *holder.functions, *training):
            yield from stored_tensors(part)
        return
    if isinstance(holder, onnx.GraphProto):
        yield from ((tensor, True) for tensor in holder.initializer)
        yield from _sparse_parts(holder.sparse_initializer)
    else:
        yield from _attribute_tensors(holder.attribute_proto, False)
    for node in holder.node:
        yield from _attribute_tensors(node.attribute, node.op_type == "Constant")


def _attribute_tensors(
    attributes: Iterable[onnx.AttributeProto], movable: bool
) -> Iterator[tuple[TensorProto, bool]]:
    for attribute in attributes:
        if attribute.HasField("t"):
            yield attribute.t, movable
        elif attribute.HasField("g"):
            yield from stored_tensors(attribute.g)
        elif attribute.HasField("sparse_tensor"):
            yield from _sparse_parts([attribute.sparse_tensor])
        else:
            yield from ((tensor, False) for tensor in attribute.tensors)
            yield from _sparse_parts(attribute.sparse_tensors)
            for graph in attribute.graphs:
                yield from stored_tensors(graph)


def _sparse_parts(tensors: Iterable[onnx.SparseTensorProto]) -> Iterator[tuple[TensorProto, bool]]:
    for sparse in tensors:
        yield sparse.values, False
        yield sparse.indices, False
