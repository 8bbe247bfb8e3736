"""A step of one token a row, with every shape and address as in the step before.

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
from onnxq.model.ports import Port
from onnxq.model.token_inputs import TokenInputs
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
        graph_id: int,
    ) -> None:
        device, count = runtime.device_of(session), len(rows)
        slot_ports = [port for port in (inputs.last, inputs.positions) if port]
        layout = {
            port.name: (port.dtype, [count] + [1] * (len(port.shape) - 1))
            for port in (inputs.ids, *slot_ports)
        }
        if inputs.scored:
            layout[inputs.scored.name] = inputs.scored.dtype, [1]  # it stays 0, for the one token
        self._inputs = Block(device, layout)
        self._ids = self._inputs.arrays[inputs.ids.name]
        self._slots = [self._inputs.arrays[port.name].reshape(-1) for port in slot_ports]
        width = logits.size(2) or 0
        self._logits = Block(device, {logits.name: (logits.dtype, (count, 1, width))})
        self._greedy = Block(device, {GREEDY_TOKEN: (np.dtype(np.int64), (count, 1))})
        self._logits_name = logits.name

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

    def run(self, ids: list[list[int]], slots: list[int]) -> None:
        self._ids[:] = ids
        for array in self._slots:
            array[:] = slots
        if self._counts_total:
            self._total.fill(max(slots) + 1)
        self._inputs.upload()
        self._run()
        self._unfetched = {self._logits, self._greedy}

    def logits(self, row: int) -> np.ndarray:
        return self._fetched(self._logits).arrays[self._logits_name][row]

    def greedy(self, row: int, at: int) -> int:
        return self._fetched(self._greedy).arrays[GREEDY_TOKEN].item(row)

    def _fetched(self, block: Block) -> Block:
        if block in self._unfetched:
            self._unfetched.remove(block)
            block.download()
        return block
