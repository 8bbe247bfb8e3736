"""A transformers cache whose whole content is a graph's inputs, and then its outputs."""

from typing import Any

import torch
import transformers
from transformers.cache_utils import DynamicLayer

from onnxq.exporting.subject import Tensors

KEY, VALUE, CONVOLUTION, RECURRENT = "key", "value", "conv_state", "recurrent_state"


def _name(layer: int, part: str, index: int = 0) -> str:
    return f"{layer}.{part}" + (f".{index}" if index else "")


def part_of(name: str) -> str:
    return name.split(".")[1]


class TracedCache(transformers.DynamicCache):
    """Holds tensors named like `3.key` or `0.conv_state`, and changes none in place.

    It keeps every token's key and value, so masks alone apply sliding windows.
    """

    def __init__(self, tensors: Tensors) -> None:
        super().__init__()
        self._fixed = {n: t for n, t in tensors.items() if part_of(n) not in (KEY, VALUE)}
        for layer in (int(name.split(".")[0]) for name in tensors if part_of(name) == KEY):
            self.update(tensors[_name(layer, KEY)], tensors[_name(layer, VALUE)], layer)

    def tensors(self) -> Tensors:
        """By layer."""
        tensors = dict(self._fixed)
        for index, layer in enumerate(self.layers):
            if layer.keys is not None:
                tensors |= {_name(index, KEY): layer.keys, _name(index, VALUE): layer.values}
        return dict(sorted(tensors.items(), key=lambda item: int(item[0].split(".")[0])))

    def _attention_layer(self, index: int) -> Any:
        """Masks ask for a layer by number, and that one may have no keys."""
        preferred = (*self.layers[index : index + 1], *self.layers)
        return next((layer for layer in preferred if layer.keys is not None), DynamicLayer())

    def get_seq_length(self, layer_idx: int = 0) -> Any:
        return self._attention_layer(layer_idx).get_seq_length()

    def get_mask_sizes(self, query_length: Any, layer_idx: int) -> Any:
        return self._attention_layer(layer_idx).get_mask_sizes(query_length)

    def has_previous_state(self, *_: Any, **__: Any) -> bool:
        return bool(self._fixed)

    def is_recording_past(self, layer_idx: int) -> bool:
        return False

    def increase_count(self, layer_idx: int, state_idx: int) -> None:
        """Lengths are read from the keys, so there is nothing to count."""

    def get_conv_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self._fixed.get(_name(layer_idx, CONVOLUTION, state_idx))

    def update_conv_state(
        self, states: torch.Tensor, layer_idx: int, state_idx: int = 0, *, conv_kernel_size: int
    ) -> torch.Tensor:
        """The last inputs that were seen, then `states`; as [batch, channels, time]."""
        past = self.get_conv_state(layer_idx, state_idx)
        if past is None:
            past = states.new_zeros(*states.shape[:-1], conv_kernel_size)
        joined = torch.cat([past, states], dim=-1)
        self._fixed[_name(layer_idx, CONVOLUTION, state_idx)] = joined[..., -conv_kernel_size:]
        return joined

    def get_recurrent_state(self, layer_idx: int, state_idx: int = 0) -> torch.Tensor | None:
        return self._fixed.get(_name(layer_idx, RECURRENT, state_idx))

    def update_recurrent_state(
        self, states: torch.Tensor, layer_idx: int, state_idx: int = 0
    ) -> torch.Tensor:
        self._fixed[_name(layer_idx, RECURRENT, state_idx)] = states
        return states
