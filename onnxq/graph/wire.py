"""Parse a model file while leaving its large inline tensors on disk.

Protobuf can only parse a whole message, which would hold every weight in memory twice. So this
walks the wire format down to the large tensors, and rewrites each as external data that points
back into the model file.
"""

import uuid
from collections.abc import Iterator
from typing import BinaryIO

import onnx
from google.protobuf.message import DecodeError

from onnxq.errors import InputError
from onnxq.graph.limits import MAX_NESTING
from onnxq.graph.storage import Extent, point_at

# Stands for the model file itself. A model cannot forge it, since it changes with each process.
OWN_FILE = f"<model {uuid.uuid4()}>"

_LARGE_BYTES = 4096
_VARINT, _FIXED64, _BYTES, _FIXED32 = 0, 1, 2, 5
_FLOAT_DATA, _RAW_DATA = 4, 9
# For each message, the numbers of the fields that can lead to a tensor.
_CHILDREN = {
    "model": {7: "graph", 25: "function"},
    "graph": {1: "node", 5: "tensor"},
    "function": {7: "node"},
    "node": {5: "attribute"},
    "attribute": {5: "tensor", 6: "graph", 11: "graph"},
}


def parse_model(file: BinaryIO, size: int) -> onnx.ModelProto:
    """Raises DecodeError if the file is not a whole protobuf message."""
    light = _shrink(file, 0, size, "model", 0, _LARGE_BYTES)
    try:
        return onnx.ModelProto.FromString(light)
    except DecodeError:
        _shrink(file, 0, size, "model", 0, 0)  # looks everywhere, so reports deep nesting as such
        raise


def _shrink(file: BinaryIO, start: int, end: int, kind: str, depth: int, large: int) -> bytes:
    if kind == "tensor":
        return _shrink_tensor(file, start, end)
    if kind == "graph":
        if depth > MAX_NESTING:
            raise InputError(f"subgraphs are nested deeper than the limit of {MAX_NESTING}")
        depth += 1
    pieces, copied = [], start
    for number, head, body, stop in _byte_fields(file, start, end):
        child = _CHILDREN[kind].get(number)
        if child and stop - body >= large:
            smaller = _shrink(file, body, stop, child, depth, large)
            key = _encode_varint(number << 3 | _BYTES)
            pieces += [_read(file, copied, head), key, _encode_varint(len(smaller)), smaller]
            copied = stop
    return b"".join([*pieces, _read(file, copied, end)])


def _shrink_tensor(file: BinaryIO, start: int, end: int) -> bytes:
    # Packed float_data is little-endian float32, the same bytes as raw_data.
    payloads = [f for f in _byte_fields(file, start, end) if f[0] in (_FLOAT_DATA, _RAW_DATA)]
    if len(payloads) == 1:
        number, head, body, stop = payloads[0]
        tensor = onnx.TensorProto.FromString(_read(file, start, head) + _read(file, stop, end))
        is_raw = number == _RAW_DATA or tensor.data_type == onnx.TensorProto.FLOAT
        if is_raw and stop > body and tensor.data_location != onnx.TensorProto.EXTERNAL:
            point_at(tensor, Extent(OWN_FILE, body, stop - body))
            return tensor.SerializeToString()
    return _read(file, start, end)


def _byte_fields(file: BinaryIO, at: int, end: int) -> Iterator[tuple[int, int, int, int]]:
    """A message's length-delimited fields: number, key offset, payload offset, end offset."""
    while at < end:
        head = at
        key, at = _read_varint(file, at)
        number, wire_type = key >> 3, key & 7
        if number == 0 or wire_type not in (_VARINT, _FIXED64, _BYTES, _FIXED32):
            raise DecodeError("not a protobuf field")
        if wire_type == _BYTES:
            length, body = _read_varint(file, at)
            at = body + length
            if at <= end:
                yield number, head, body, at
        elif wire_type == _VARINT:
            _, at = _read_varint(file, at)
        else:
            at += 8 if wire_type == _FIXED64 else 4
    if at > end:
        raise DecodeError("a field runs past the end of its message")


def _read(file: BinaryIO, start: int, end: int) -> bytes:
    file.seek(start)
    return file.read(end - start)


def _read_varint(file: BinaryIO, at: int) -> tuple[int, int]:
    value = 0
    for index, byte in enumerate(_read(file, at, at + 10)):
        value |= (byte & 0x7F) << (7 * index)
        if byte < 0x80:
            return value, at + index + 1
    raise DecodeError("an unfinished number")


def _encode_varint(value: int) -> bytes:
    encoded = bytearray()
    while value >= 0x80:
        encoded.append(value & 0x7F | 0x80)
        value >>= 7
    return bytes([*encoded, value])
