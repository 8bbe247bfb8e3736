"""A step of one token a row, or a pass of a few, with the shapes and addresses of the last.

It is bound once. Its inputs share a block, so the host's part is to write a few numbers. On CUDA it
is one captured graph. There, in ONNX Runtime:

- `gpu_graph_id` -1 runs the nodes as usual. The first run with another id runs them twice, captures
  them, and launches the capture; so a step must bear repeating, and never writes its own inputs.
- Later runs with that id launch the capture and wait for it. They ignore the binding, so a buffer
  that moves needs a new id. An input that a kernel reads on the host keeps its captured value.
- A capture keeps using arena memory that other runs are given too. So what must outlive a run lies
  in blocks of our own.
"""

from functools import partial
from typing import Any

import numpy as np

from onnxq.decoding.kv_cache import KvCache
from onnxq.decoding.memory import Block
from onnxq.decoding.step_graph import GREEDY_TOKEN
from onnxq.model.image_spans import Images, skipped_positions
from onnxq.model.ports import Port
from onnxq.model.token_inputs import LAST, TokenInputs
from onnxq.running import runtime


class FixedStep:
    """For these `rows` of the cache, where it now lies. Its results last until it runs again."""

    def __init__(
        self,
        session: Any,
        inputs: TokenInputs,
        logits: Port,
        cache: KvCache,
        rows: range,
        tokens: int,
        graph_id: int,
    ) -> None:
        device, count = runtime.device_of(session), len(rows)
        position_axes = len(inputs.positions.shape) if inputs.positions else 0
        shapes = (
            (inputs.ids, [count, tokens]),
            (inputs.last, [count]),
            (inputs.positions, [3, count, tokens][-position_axes:]),
            (inputs.scored, [tokens]),
            (inputs.is_image, [1, 1, 1]),  # it stays false
            (inputs.features, [1, 1, inputs.features and inputs.features.size(2)]),
        )
        layout: Any = {port.name: (port.dtype, shape) for port, shape in shapes if port}
        self._inputs = Block(device, layout)
        arrays, self._tokens = self._inputs.arrays, tokens
        self._ids, self._last = _flat(arrays[inputs.ids.name]), _flat(arrays[LAST])
        self._positions = arrays[inputs.positions.name] if inputs.positions else None
        self._has_grid_positions = inputs.has_grid_positions
        if inputs.scored:
            arrays[inputs.scored.name][:] = range(tokens)
        width = logits.size(2) or 0
        self._logits = Block(device, {logits.name: (logits.dtype, (count, tokens, width))})
        self._greedy = Block(device, {GREEDY_TOKEN: (np.dtype(np.int64), (count, tokens))})
        self._logits_name, self._picks = logits.name, _flat(self._greedy.arrays[GREEDY_TOKEN])

        binding = session.io_binding()
        cache.bind(binding, rows)
        for name, array in self._inputs.arrays.items():
            binding.bind_input(name, *self._inputs.place(array))
        for block in (self._logits, self._greedy):
            ((name, array),) = block.arrays.items()
            binding.bind_output(name, *block.place(array))
        # GroupQueryAttention's CUDA kernel takes the total as a bound; the CPU's needs it true.
        self._total = np.array(cache.slots, np.int32)
        self._counts_total = bool(inputs.total) and device.kind == "cpu"
        if inputs.total:
            binding.bind_ortvalue_input(inputs.total.name, runtime.host_value(self._total))
        options = runtime.quiet_run_options(graph_id)
        self._run = partial(session.run_with_iobinding, binding, options)
        self._unfetched: set[Block] = set()

    def run(self, ids: list[list[int]], slots: list[int], images: list[Images]) -> None:
        """`slots` are those of each row's first new token."""
        for row, slot in enumerate(slots):
            self._last[row] = slot + self._tokens - 1
            for at, token in enumerate(ids[row], row * self._tokens):
                self._ids[at] = token
        if self._positions is not None:
            firsts = np.array(slots)
            if self._has_grid_positions:
                firsts -= [skipped_positions(each) for each in images]
            self._positions[:] = firsts[:, None] + np.arange(self._tokens)
        if self._counts_total:
            self._total.fill(max(slots) + 1)
        self._inputs.upload()
        self._run()
        self._unfetched = {self._logits, self._greedy}

    def logits(self, row: int) -> np.ndarray:
        return self._fetched(self._logits).arrays[self._logits_name][row]

    def greedy(self, row: int, at: int) -> int:
        self._fetched(self._greedy)
        return self._picks[row * self._tokens + at % self._tokens]

    def _fetched(self, block: Block) -> Block:
        if block in self._unfetched:
            self._unfetched.remove(block)
            block.download()
        return block


def _flat(array: np.ndarray) -> memoryview:
    """A run empties the processor's caches, after which a call into NumPy costs many times more."""
    return array.reshape(-1).data
