"""The kernels in another process, as the `Library` and the `Memory` of onnxq.diagnosis.harness."""

import os
import struct
import subprocess
from typing import get_args

import numpy as np

from onnxq.running import binding

UPLOAD, DOWNLOAD, FREE = range(3)
RUN = {op: command for command, op in enumerate(get_args(binding.Op), FREE + 1)}


class Remote:
    device = "cpu"

    def __init__(self, command, wanted):
        self._process = subprocess.Popen(
            command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            env=os.environ | {"ONNXQ_ISA": wanted},
        )
        self._sizes = {}
        self.greeting = self._process.stdout.readline().decode().strip()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self._process.communicate()

    def upload(self, data):
        _, address = self._ask(UPLOAD, 0, data.size, data.tobytes())
        self._sizes[address] = data.size
        return address

    def download(self, address, size):
        return np.frombuffer(self._ask(DOWNLOAD, address, size)[0], np.uint8)

    def free(self, address):
        if self._process.poll() is None:
            self._ask(FREE, address, self._sizes.pop(address))

    def run(self, op, context):
        self._ask(RUN[type(op)], context.threads, len(bytes(op)), bytes(op))

    def _ask(self, command, argument, size, payload=b""):
        self._process.stdin.write(struct.pack("<3Q", command, argument, size) + payload)
        self._process.stdin.flush()
        expected = 8 + (size if command == DOWNLOAD else 0)
        reply = self._process.stdout.read(expected)
        if len(reply) < expected:
            raise RuntimeError(f"the kernels crashed with status {self._process.wait()}")
        return reply[:-8], int.from_bytes(reply[-8:], "little")
