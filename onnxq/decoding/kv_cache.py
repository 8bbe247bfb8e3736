"""A KV cache that stays where it is: each past and its present are bound to one roomy buffer."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from onnxq.analysis.attention.form import SCALE_BYTES
from onnxq.decoding.angles import Tables
from onnxq.decoding.memory import Block
from onnxq.model.state import State
from onnxq.running.runtime import Device

_SLOT_STEP = 64


class KvCache:
    """Each tensor is [rows, heads, slots, width]. RoPE's `tables` have a row for each slot."""

    def __init__(
        self, device: Device, state: Sequence[State], tables: Tables, longest: int | None
    ) -> None:
        self.state = [each for each in state if each.kind == "cache"]
        self._device, self._table_makers, self._longest = device, tables, longest
        self.rows = self.slots = 0
        self.block = self._tables = Block(device, {})

    def reserve(self, slots: int, used: Sequence[int]) -> bool:
        """Make room for `slots` tokens in each row, keeping its `used`. True if it moved."""
        if slots <= self.slots and len(used) <= self.rows:
            return False
        wanted = max(slots, self.slots * 3 // 2) if slots > self.slots else max(slots, *used)
        roomy = wanted + -wanted % _SLOT_STEP
        slots = max(slots, min(roomy, self._longest or roomy))
        rows = 2 ** math.ceil(math.log2(len(used)))
        layout = {each.past.name: (each.past.dtype, each.shape(rows, slots)) for each in self.state}
        block = Block(self._device, layout)
        for row, length in enumerate(used[: self.rows]):
            self._copy(self.block, row, block, row, length)
        if slots != self.slots:
            tables = {name: make(slots) for name, make in self._table_makers.items()}
            self._tables = Block.of(self._device, tables)
        self.block, self.rows, self.slots = block, rows, slots
        return True

    def copy_row(self, source: int, target: int, length: int) -> None:
        self._copy(self.block, source, self.block, target, length)

    def _copy(self, old: Block, old_row: int, new: Block, new_row: int, length: int) -> None:
        for name, array in new.arrays.items() if length else ():
            new.copy(array[new_row, :, :length], old, old.arrays[name][old_row, :, :length])

    def write(self, name: str, rows: range, values: np.ndarray) -> None:
        """Start the `rows` of one tensor with keys or values that another graph has made."""
        target = self.block.arrays[name][rows.start : rows.stop]
        target[:, :, : values.shape[2]] = as_cache_type(values, target.dtype)
        self.block.upload(target)

    def bind(self, binding: Any, rows: range) -> None:
        for each in self.state:
            place = self.block.place(self.block.arrays[each.past.name][rows.start : rows.stop])
            binding.bind_input(each.past.name, *place)
            binding.bind_output(each.present, *place)
        for name, table in self._tables.arrays.items():
            binding.bind_input(name, *self._tables.place(table))


def as_cache_type(values: np.ndarray, dtype: np.dtype) -> np.ndarray:
    """Keys or values as our Attention would store them. docs/ops.md has the 8-bit form."""
    if values.dtype == dtype or dtype != np.int8:
        with np.errstate(over="ignore"):
            return values.astype(dtype, copy=False)
    values = values.astype(np.float32)
    is_finite = np.isfinite(values).all(axis=-1, keepdims=True)
    values = np.where(is_finite, values, 0)
    wanted = np.maximum(np.abs(values).max(axis=-1, keepdims=True) / 127, np.float32(2.0**-119))
    rounded_up = (wanted.view(np.int32) + 0xFFFF) & ~0xFFFF  # to 7 bits after the leading one
    mantissa = (rounded_up >> 16) & 127
    exponent = np.where(is_finite, (rounded_up >> 23) - 127 - 7, 127)
    padding = np.zeros((*values.shape[:-1], SCALE_BYTES - 2))
    codes = np.rint(values / rounded_up.view(np.float32))
    return np.concatenate([codes, mantissa, exponent, padding], axis=-1).astype(np.int8)
