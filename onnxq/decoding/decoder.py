"""Running a causal model a few tokens at a time."""

from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxq.errors import InputError
from onnxq.graph import load
from onnxq.model.interface import Interface
from onnxq.model.token_inputs import TokenInputs
from onnxq.running import runtime


class Decoder:
    """Feed a prompt, then further tokens; each `step` gives the logits of the tokens it was fed.

    The cache stays on the session's device, through I/O binding where that is not the CPU. A graph
    without a cache rereads the whole text each step.
    """

    def __init__(self, session: Any, interface: Interface | None = None) -> None:
        interface = interface or describe(session)
        self.inputs, self._logits = decoding_ports(interface)
        self._presents = [state.present for state in self.inputs.state]
        self._session = session
        self._device = runtime.device_of(session)
        self._options = runtime.quiet_run_options()
        # On the CPU a plain run copies nothing either, and saves some Python calls for each tensor.
        ports = (interface.outputs[self._logits], *(state.past for state in self.inputs.state))
        native = all(runtime.is_native(port.dtype) for port in ports)
        self._binds = self._device.kind != "cpu" or not native
        self.reset()

    def reset(self) -> None:
        """Forget the text so far."""
        self._ids = self._mask = np.zeros((0, 0), np.int64)
        self._cache: dict[str, Any] = {}

    @property
    def length(self) -> int:
        """Tokens a row so far, padding included."""
        return self._mask.shape[1]

    def step(self, ids: ArrayLike, mask: ArrayLike | None = None) -> np.ndarray:
        """Append `ids` [batch, new], with `mask` 0 at padding. Returns [batch, new, vocabulary]."""
        new = all_ids = np.atleast_2d(ids)
        all_mask = np.ones_like(new) if mask is None else np.atleast_2d(mask)
        if self.length:
            all_ids, all_mask = np.hstack([self._ids, new]), np.hstack([self._mask, all_mask])
        if self.inputs.state:
            logits = self._run_cached(new, all_mask)
        else:
            logits = self._run_whole(all_ids, all_mask)[:, -new.shape[1] :]
        self._ids, self._mask = all_ids, all_mask
        return logits

    def _run_whole(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        length = ids.shape[1]
        room = (self.inputs.fixed_length or length) - length
        if room < 0:
            raise InputError(f"the model takes {self.inputs.fixed_length} tokens; got {length}")
        # Causal attention never looks to the right, so padding there changes nothing.
        feeds = self.inputs.feeds(*(np.pad(array, ((0, 0), (0, room))) for array in (ids, mask)))
        (logits,) = self._session.run([self._logits], feeds, self._options)
        return logits[:, :length]

    def _run_cached(self, ids: np.ndarray, mask: np.ndarray) -> np.ndarray:
        feeds = self.inputs.step_feeds(ids, mask)
        if not self._cache:
            feeds |= self.inputs.initial_state(len(ids))
        if self._binds:
            logits, *presents = self._run_bound(feeds)
        else:
            outputs = [self._logits, *self._presents]
            logits, *presents = self._session.run(outputs, feeds | self._cache, self._options)
        pasts = (state.past.name for state in self.inputs.state)
        self._cache = dict(zip(pasts, presents, strict=True))
        return logits

    def _run_bound(self, feeds: dict[str, np.ndarray]) -> list[Any]:
        values = {name: runtime.host_value(array) for name, array in feeds.items()} | self._cache
        logits, presents = runtime.run_bound(
            self._session, values, self._logits, self._presents, self._options
        )
        return [logits, *presents]


def describe(session: Any, head_size: int | None = None) -> Interface:
    """From the session's graph if its file is known, since that tells more."""
    file = runtime.file_of(session)
    return Interface(load(file).proto.graph if file else session, head_size=head_size)


def decoding_ports(interface: Interface) -> tuple[TokenInputs, str]:
    """The token inputs and the name of the logits. Refuses a model that text alone cannot run."""
    if interface.tokens is None:
        names = ", ".join(interface.ports)
        raise InputError(f"the model does not read token ids; its inputs are {names}")
    if interface.tokens.others:
        names = ", ".join(port.name for port in interface.tokens.others)
        raise InputError(f"the model has inputs that text cannot supply: {names}")
    logits = interface.logits_name()
    if logits is None or len(interface.outputs[logits].shape) not in (0, 3):
        raise InputError(
            "the model is not a causal language model: none of its outputs "
            f"({', '.join(interface.results)}) is logits of shape [batch, sequence, vocabulary]"
        )
    return interface.tokens, logits
