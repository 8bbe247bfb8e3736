"""An encoder: the first step of an encoder-decoder, whose result is the decoder's first state."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxq.decoding.memory import OnDevice
from onnxq.errors import InputError, some
from onnxq.model.interface import ENCODED, ENCODER_MASK, MASK, Interface, Sample
from onnxq.running import runtime


class Encoder(OnDevice):
    def __init__(self, session: Any, interface: Interface) -> None:
        super().__init__(runtime.device_of(session))
        self._session, self._ports = session, interface.ports
        self.source_port, *others = (port for port in self._ports.values() if port.name != MASK)
        if others:
            names = some([port.name for port in others])
            raise InputError(f"the encoder has inputs that onnxq cannot supply: {names}")

    def run(self, source: ArrayLike, mask: ArrayLike | None) -> Sample:
        source = np.asarray(source)
        if mask is None and MASK in self._ports:
            mask = np.ones(source.shape[:2], np.int64)
        known: dict[str, Any] = {self.source_port.name: source, MASK: mask}
        feeds = {
            name: np.ascontiguousarray(known[name], port.dtype)
            for name, port in self._ports.items()
        }
        with self._turn, runtime.ort_errors("the encoder failed on this input"):
            hidden = self._session.run(None, feeds, runtime.quiet_run_options())[0]
        seen = np.ones(hidden.shape[:2], np.int64) if mask is None else np.asarray(mask)
        return {ENCODED: hidden, ENCODER_MASK: seen}
