"""Steps whose cache stays where it is: past and present are bound to one roomy buffer.

A step of one token has its own binding, made once. Its inputs share a block, so the host's part is
to write two or three numbers. On CUDA that step is one captured graph. There, in ONNX Runtime:

- `gpu_graph_id` -1 runs the nodes as usual. The first run with another id runs them twice, captures
  them, and launches the capture; so a step must bear repeating, and never writes its own inputs.
- Later runs with that id launch the capture and wait for it. They ignore the binding, so a buffer
  that moves needs a new id. An input that a kernel reads on the host keeps its captured value.
- A capture keeps using arena memory that other runs are given too. So what must outlive a run lies
  in blocks of our own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np
import onnx

from onnxq.decoding.angles import Tables
from onnxq.decoding.capture import is_replayable
from onnxq.decoding.decoder import decoding_ports
from onnxq.decoding.memory import Block
from onnxq.decoding.step_graph import GREEDY_TOKEN, rope_rows
from onnxq.model.interface import Interface
from onnxq.model.ports import Port
from onnxq.running import runtime

_SLOT_STEP = 64


class InPlaceSteps:
    """`graph` is the session's, and `tables` are the inputs that were added to it for RoPE."""

    def __init__(self, session: Any, graph: onnx.GraphProto, tables: Tables) -> None:
        self._session, self._table_makers = session, tables
        self._longest, self._replays = rope_rows(graph), is_replayable(graph)
        interface = Interface(graph)
        self._inputs, logits = decoding_ports(interface)
        self._device = runtime.device_of(session)
        self._logits_port = interface.outputs[logits]
        self._logits = self._logits_block(1)
        self._latest_logits = self._logits
        self._token = None
        if GREEDY_TOKEN in interface.outputs:
            self._token = Block(self._device, {GREEDY_TOKEN: (np.dtype(np.int64), (1, 1))})
        self._plain = runtime.quiet_run_options()
        self._captures = 0
        self._slots = 0
        self._cache: Block | None = None
        self._step: Callable[[int, int], None] | None = None

    def reserve(self, slots: int, used: int) -> None:
        """Make room for `slots` tokens, keeping the first `used`."""
        if slots <= self._slots:
            return
        wanted = max(slots, self._slots * 3 // 2)
        roomy = wanted + -wanted % _SLOT_STEP
        slots = max(slots, min(roomy, self._longest or roomy))
        layout = {s.past.name: (s.past.dtype, s.shape(1, slots)) for s in self._inputs.state}
        cache = Block(self._device, layout)
        if self._cache and used:
            self._cache.download()
            for name, array in cache.arrays.items():
                array[:, :, :used] = self._cache.arrays[name][:, :, :used]
            cache.upload()
        tables = {name: make(slots) for name, make in self._table_makers.items()}
        self._tables = Block.of(self._device, tables) if tables else None
        self._cache, self._slots = cache, slots
        self._prompt_binding = self._binding()
        if self._inputs.has_fixed_steps:
            self._step = self._fixed_step()

    def rewind(self, length: int) -> int:
        return length  # later slots are never read, and are written over

    def run(self, ids: Sequence[int], start: int) -> None:
        if start + len(ids) > self._slots:
            self.reserve(start + len(ids), start)
        # GroupQueryAttention treats a first token as a prompt, which a fixed total would hide.
        if self._step and len(ids) == 1 and start:
            self._step(ids[0], start)
            self._latest_logits = self._logits
        else:
            self._run_prompt(ids, start)

    def logits(self) -> np.ndarray:
        self._latest_logits.download()
        return self._latest_logits.arrays[self._logits_port.name][0]

    def greedy(self) -> int | None:
        if not self._token:
            return None
        self._token.download()
        return self._token.arrays[GREEDY_TOKEN].item()

    def _logits_block(self, rows: int) -> Block:
        port = self._logits_port
        return Block(self._device, {port.name: (port.dtype, (1, rows, port.size(2) or 0))})

    def _binding(self) -> Any:
        assert self._cache
        binding = self._session.io_binding()
        for state in self._inputs.state:
            binding.bind_input(state.past.name, *self._cache.place(state.past.name))
            binding.bind_output(state.present, *self._cache.place(state.past.name))
        if self._tables:
            for name in self._tables.arrays:
                binding.bind_input(name, *self._tables.place(name))
        if self._token:
            binding.bind_output(GREEDY_TOKEN, *self._token.place(GREEDY_TOKEN))
        return binding

    def _run_prompt(self, ids: Sequence[int], start: int) -> None:
        binding, name = self._prompt_binding, self._logits_port.name
        mask = np.ones((1, start + len(ids)), np.int64)
        feeds = self._inputs.step_feeds(np.array([ids]), mask)  # must outlive the run
        for input_name, array in feeds.items():
            binding.bind_ortvalue_input(input_name, runtime.host_value(array))
        rows = self._logits_port.size(1) or len(ids)
        self._latest_logits = self._logits if rows == 1 else self._logits_block(rows)
        binding.bind_output(name, *self._latest_logits.place(name))
        self._session.run_with_iobinding(binding, self._plain)

    def _fixed_step(self) -> Callable[[int, int], None]:
        """A function that runs one token at one slot, with every shape and address as before."""
        inputs, binding = self._inputs, self._binding()
        slot_ports = [port for port in (inputs.last, inputs.positions) if port]
        block = Block(self._device, {p.name: _one_number(p) for p in (inputs.ids, *slot_ports)})
        for name in block.arrays:
            binding.bind_input(name, *block.place(name))
        binding.bind_output(self._logits_port.name, *self._logits.place(self._logits_port.name))
        token_array = block.arrays[inputs.ids.name]
        slot_arrays = [block.arrays[port.name] for port in slot_ports]

        # GroupQueryAttention's CUDA kernel takes the total as a bound; the CPU's needs it true.
        total = np.array(self._slots, np.int32)
        follows_text = self._device.kind == "cpu"
        if inputs.total:
            binding.bind_ortvalue_input(inputs.total.name, runtime.host_value(total))
        self._captures += 1
        options = runtime.quiet_run_options(graph_id=self._captures if self._replays else -1)
        run = partial(self._session.run_with_iobinding, binding, options)

        def step(token: int, slot: int) -> None:
            token_array.fill(token)
            for array in slot_arrays:
                array.fill(slot)
            if follows_text:
                total.fill(slot + 1)
            block.upload()
            run()

        return step


def _one_number(port: Port) -> tuple[np.dtype, list[int]]:
    return port.dtype, [1] * len(port.shape)
