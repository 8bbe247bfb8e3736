"""What a model carries from one step to the next: each `past` input and its `present` output."""

import re
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np
import onnx

from onnxq.errors import InputError
from onnxq.model.ports import Port, Ports, graph_port

# cache      Gains a slot for each token, so it can be cut back, or appended to in place.
# recurrent  Has a fixed shape, starts as zeros, and is replaced whole by each step.
# encoder    Is worked out from an encoder's output by the first step, and then stays as it is.
Kind = Literal["cache", "recurrent", "encoder"]

_PAST = re.compile(r"past(_key_values)?(?=[._])")
_RECURRENT = re.compile(r"[._](conv|recurrent|ssm)")
_ENCODER = re.compile(r"[._](encoder|cross)")


@dataclass(frozen=True)
class State:
    past: Port
    present: str
    kind: Kind

    @property
    def time_axis(self) -> int:
        """Of a cache's free axes the first is the batch, unless that is fixed; the last is time."""
        free = self._free_axes()
        if len(free) not in (1, 2) or free == [0]:
            raise InputError(
                f"cannot make an empty cache for '{self.past.name}' of shape "
                f"{list(self.past.shape)}: its length must be free, and its head count and head "
                "size fixed"
            )
        return free[-1]

    @property
    def batch_axis(self) -> int:
        return self._free_axes()[0]

    def shape(self, batch: int, slots: int = 0) -> list[int]:
        free = self._free_axes()
        sizes = dict.fromkeys(free[:1], batch)
        if self.kind != "recurrent":
            sizes[self.time_axis] = slots
        elif len(free) > 1:
            raise InputError(f"the state '{self.past.name}' has free axes besides its batch")
        return [sizes.get(axis, self.past.size(axis) or 0) for axis in range(len(self.past.shape))]

    def initial(self, batch: int) -> np.ndarray:
        """Its value before the first token."""
        return np.zeros(self.shape(batch), self.past.dtype)

    def _free_axes(self) -> list[int]:
        return [axis for axis in range(len(self.past.shape)) if self.past.size(axis) is None]


def find_state(
    inputs: Ports, outputs: Ports, graph: onnx.GraphProto | None, head_size: int | None = None
) -> tuple[State, ...]:
    """onnxruntime-genai leaves the head size free. It comes from `graph`, or else `head_size`."""
    head_sizes = _head_sizes(graph) if graph and any(map(_lacks_head_size, inputs.values())) else {}
    found = []
    for name, past in inputs.items():
        candidates = (_PAST.sub(stem, name, count=1) for stem in ("present", r"present\1"))
        present = next((other for other in candidates if other in outputs), None)
        if not present or not _PAST.match(name):
            continue
        if _lacks_head_size(past) and (size := head_sizes.get(name, head_size)):
            past = replace(past, shape=(*past.shape[:3], size))
        found.append(State(past, present, _kind(name)))
    return tuple(found)


def _kind(name: str) -> Kind:
    if _RECURRENT.search(name):
        return "recurrent"
    return "encoder" if _ENCODER.search(name) else "cache"


def _lacks_head_size(port: Port) -> bool:
    return len(port.shape) == 4 and port.size(3) is None and port.size(2) is None


def _head_sizes(graph: onnx.GraphProto) -> dict[str, int]:
    """By input of each attention node. Ours states it; another's width gives it away."""
    widths = {value.name: graph_port(value).size(-1) for value in graph.value_info}
    head_sizes = {}
    for node in graph.node:
        counts = {attribute.name: attribute.i for attribute in node.attribute}
        if node.domain == "ai.onnxq" and "head_size" in counts:
            head_sizes.update(dict.fromkeys(node.input, counts["head_size"]))
        heads = counts.get("num_heads") or counts.get("q_num_heads")
        if not heads:
            continue
        packed = len(node.input) > 1 and not node.input[1]
        query_heads = heads + 2 * counts.get("kv_num_heads", heads) * packed
        for name, divisor in ((node.output[0], heads), (node.input[0], query_heads)):
            if width := widths.get(name):
                head_sizes.update(dict.fromkeys(node.input, width // divisor))
    return head_sizes
