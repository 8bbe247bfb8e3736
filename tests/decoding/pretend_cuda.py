"""ONNX Runtime's CUDA provider as the loop sees it, acted by the CPU provider.

Device memory is apart from the host's. A graph id's first run happens three times, and later ones
ignore their binding: they use the captured shapes and addresses, and the host inputs' old values.
"""

import ctypes
import threading

import numpy as np
import onnx

from onnxq import InputError
from onnxq.decoding import memory
from onnxq.running import runtime


class Card:
    def __init__(self, monkeypatch):
        self.copies = []  # "up" or "down", and the bytes
        self.sessions = []
        self.refuses_capture = False
        self.during_capture = None  # called in the middle of each capture
        self._capturer = None  # the thread that is capturing
        self.held = {}  # the bytes at each address that has not been freed
        self._allocations = []  # never given back, so that a stale address gives a wrong answer
        self._open_on_cpu = runtime.session
        monkeypatch.setattr(runtime, "session", self._open)
        monkeypatch.setattr(memory, "Gpu", lambda number: self)

    def _open(self, proto, provider, **settings):
        self.check_no_capture()
        (options,) = runtime.provider_options(provider).values()
        captures = options.get("enable_cuda_graph") == "1"
        if captures and self.refuses_capture:
            raise InputError(
                "This session cannot use the graph capture feature as requested by the user"
            )
        graph = onnx.GraphProto.FromString(proto.graph.SerializeToString())
        self.sessions.append(Session(self._open_on_cpu(proto, **settings), graph, captures, self))
        return self.sessions[-1]

    def check_no_capture(self):
        if self._capturer not in (None, threading.current_thread()):
            raise RuntimeError("operation not permitted when stream is capturing")

    def capture(self):
        self._capturer = threading.current_thread()
        if self.during_capture:
            self.during_capture()
        self._capturer = None

    # The card is its own `driver.Gpu`.

    def allocate(self, size):
        self.check_no_capture()
        self._allocations.append(roomy := np.zeros(size + 256, np.uint8))
        address = roomy.ctypes.data + -roomy.ctypes.data % 256
        self.held[address] = size
        return address

    def free(self, address):
        self.check_no_capture()
        del self.held[address]

    def write(self, address, data):
        self.check_no_capture()
        self.copies.append(("up", data.nbytes))
        ctypes.memmove(address, data.ctypes.data, data.nbytes)

    def read(self, address, out):
        self.copies.append(("down", out.nbytes))
        ctypes.memmove(out.ctypes.data, address, out.nbytes)

    def copy(self, destination, source, size):
        ctypes.memmove(destination, source, size)


class Binding:
    def __init__(self):
        self.inputs, self.outputs, self.on_host = {}, {}, {}

    def bind_input(self, name, device, number, *place):
        assert device == "cuda"
        self.inputs[name] = place

    def bind_output(self, name, device, number=0, *place):
        self.outputs[name] = place

    def bind_ortvalue_input(self, name, value):
        self.on_host[name] = value

    def get_outputs(self):
        return self.results


class Session:
    def __init__(self, session, graph, captures, card=None):
        self._card = card
        self.graph, self.captures, self.replays = graph, {}, 0
        self._session, self._may_capture = session, captures

    def get_providers(self):
        return [runtime.CUDA, runtime.CPU]

    def get_provider_options(self):
        return {runtime.CUDA: {"device_id": "0"}}

    def run(self, *arguments):
        return self._session.run(*arguments)

    def io_binding(self):
        return Binding()

    def run_with_iobinding(self, binding, options):
        if self._card:
            self._card.check_no_capture()
        graph_id = int(options.get_run_config_entry("gpu_graph_id"))
        if graph_id == -1 or not self._may_capture:
            binding.results = self._run(self._bound(binding))
        elif graph_id in self.captures:
            self.replays += 1
            self._run(self.captures[graph_id])
        else:
            assert all(binding.outputs.values()), "an output would lie in the arena"
            self.captures[graph_id] = self._bound(binding)
            if self._card:
                self._card.capture()
            for _ in range(3):
                self._run(self.captures[graph_id])

    def _bound(self, binding):
        real = self._session.io_binding()
        for name, place in binding.inputs.items():
            real.bind_input(name, "cpu", 0, *place)
        for name, place in binding.outputs.items():
            real.bind_output(name, "cpu", 0, *place)
        for name, value in binding.on_host.items():
            real.bind_cpu_input(name, np.array(value.numpy()))
        return real

    def _run(self, real):
        self._session.run_with_iobinding(real)
        return real.get_outputs()
