"""Run an encoder-decoder: the encoder once, and then the decoder a token at a time."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from onnxq.decoding.opening import open_session
from onnxq.errors import InputError, some
from onnxq.model.bundle import DECODER, ENCODER, WITH_PAST, Graphs, load_steps
from onnxq.model.interface import ENCODED, ENCODER_MASK, MASK, Interface
from onnxq.model.ports import Port
from onnxq.running import runtime

Arrays = dict[str, np.ndarray]


class EncoderDecoder:
    """The sessions of a folder's graphs. `interfaces` describes each, by role."""

    def __init__(self, graphs: Graphs, provider: str = "cpu", threads: int | None = None) -> None:
        models = load_steps(graphs)
        self.interfaces = {role: Interface(model.proto.graph) for role, model in models.items()}
        self._sessions = {
            role: open_session(model.proto, provider, threads) for role, model in models.items()
        }
        self._options = runtime.quiet_run_options()

    @property
    def source_port(self) -> Port:
        """What the encoder reads: input_ids, input_features, pixel_values or the like."""
        return next(port for port in self.interfaces[ENCODER].ports.values() if port.name != MASK)

    @property
    def cache_type(self) -> str | None:
        later = self.interfaces.get(WITH_PAST)
        return next((state.past.dtype.name for state in later.state), None) if later else None

    def encode(self, source: ArrayLike, mask: ArrayLike | None = None) -> Arrays:
        """What the decoder needs of a batch of inputs. `mask` is 0 at padding."""
        source = np.asarray(source)
        ports = self.interfaces[ENCODER].ports
        if mask is None and MASK in ports:
            mask = np.ones(source.shape[:2], np.int64)
        feeds = self.feeds(ENCODER, {self.source_port.name: source, MASK: mask})
        with runtime.ort_errors("the encoder failed on this input"):
            hidden = self._sessions[ENCODER].run(None, feeds, self._options)[0]
        seen = np.ones(hidden.shape[:2], np.int64) if mask is None else np.asarray(mask)
        return {ENCODED: hidden, ENCODER_MASK: seen}

    def feeds(self, role: str, known: Mapping[str, Any]) -> dict[str, Any]:
        """The inputs of a graph out of `known`, each array in its input's type."""
        ports = self.interfaces[role].ports
        if missing := [name for name in ports if name not in known]:
            raise InputError(f"{role} has inputs that onnxq cannot supply: {some(missing)}")
        return {
            name: np.ascontiguousarray(value, port.dtype)
            if isinstance(value := known[name], np.ndarray | list)
            else value
            for name, port in ports.items()
        }

    def run_decoder(self, role: str, known: Mapping[str, Any]) -> tuple[np.ndarray, dict[str, Any]]:
        """The logits, and the new caches under their names as inputs, left on their device."""
        session = self._sessions[role]
        # After the first step, a merged decoder returns stand-ins for the encoder's cache.
        presents = [
            name
            for name in self.interfaces[role].outputs
            if name.startswith("present.") and (role == DECODER or ".encoder." not in name)
        ]
        values = {
            name: runtime.host_value(value) if isinstance(value, np.ndarray) else value
            for name, value in self.feeds(role, known).items()
        }
        with runtime.ort_errors("the decoder failed on this input"):
            logits, caches = runtime.run_bound(session, values, "logits", presents, self._options)
        pasts = (name.replace("present", "past_key_values", 1) for name in presents)
        return logits, dict(zip(pasts, caches, strict=True))


class Decoding:
    """One batch of texts being written, given what `EncoderDecoder.encode` returned."""

    def __init__(self, model: EncoderDecoder, encoded: Arrays) -> None:
        self._model = model
        self._known: dict[str, Any] = dict(encoded)
        self.ids = np.zeros((len(encoded[ENCODED]), 0), np.int64)

    def step(self, ids: ArrayLike) -> np.ndarray:
        """Append `ids` [batch, new]. Returns their logits, [batch, new, vocabulary]."""
        new = np.atleast_2d(ids)
        if self.ids.size and WITH_PAST in self._model.interfaces:
            # optimum's graphs take one token at a time after a past.
            columns = np.hsplit(new, new.shape[1])
            return np.concatenate([self._run(WITH_PAST, column) for column in columns], axis=1)
        return self._run(DECODER, new)[:, -new.shape[1] :]

    def feeds(self, role: str, ids: ArrayLike) -> Arrays:
        """What the graph would be fed if `ids` came next."""
        feeds = self._model.feeds(role, self._known | self._token_inputs(role, np.atleast_2d(ids)))
        return {name: v if isinstance(v, np.ndarray) else v.numpy() for name, v in feeds.items()}

    def _token_inputs(self, role: str, new: np.ndarray) -> Arrays:
        text = np.hstack([self.ids, new])
        start = self.ids.shape[1] if role == WITH_PAST else 0
        return {
            "input_ids": text[:, start:],
            "decoder_attention_mask": np.ones_like(text),
            "cache_position": np.arange(start, text.shape[1]),
        }

    def _run(self, role: str, new: np.ndarray) -> np.ndarray:
        logits, caches = self._model.run_decoder(role, self._known | self._token_inputs(role, new))
        self._known |= caches
        self.ids = np.hstack([self.ids, new])
        return logits
