"""What a model's inputs mean, going by the names that the common exporters give them."""

import re
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import onnx
from numpy.typing import ArrayLike
from onnx import TensorProto, helper

from onnxq.errors import InputError

_ROLES = {
    "ids": ("input_ids", "ids", "tokens", "token_ids", "idx"),
    "mask": ("attention_mask", "input_mask", "mask"),
    "positions": ("position_ids", "positions"),
    "token_types": ("token_type_ids", "segment_ids"),
    "cache_position": ("cache_position",),
    "use_cache": ("use_cache_branch",),
}
_PAST = re.compile(r"past(_key_values)?(?=[._])")


@dataclass(frozen=True)
class Port:
    """An input or output. A dimension is a size, or a name or None when it is free."""

    name: str
    dtype: np.dtype
    shape: tuple[int | str | None, ...]

    def size(self, axis: int) -> int | None:
        """The fixed size of an axis, if it has one."""
        size = self.shape[axis] if -len(self.shape) <= axis < len(self.shape) else None
        return size if isinstance(size, int) else None


@dataclass(frozen=True)
class TokenInputs:
    """The inputs of a model that reads tokens, by role."""

    ids: Port
    outputs: tuple[Port, ...]
    cache: dict[str, Port]  # each past input, under the name of the output that continues it
    others: tuple[Port, ...]  # required inputs of no known role, which `feeds` leaves out
    mask: Port | None = None
    positions: Port | None = None
    token_types: Port | None = None
    cache_position: Port | None = None
    use_cache: Port | None = None

    @property
    def fixed_batch(self) -> int | None:
        return self.ids.size(0)

    @property
    def fixed_length(self) -> int | None:
        return self.ids.size(1)

    @property
    def results(self) -> tuple[Port, ...]:
        """The outputs that are not part of the cache."""
        return tuple(port for port in self.outputs if port.name not in self.cache)

    @property
    def logits(self) -> Port:
        """The output called `logits`, or else the first that is not part of the cache."""
        return next((port for port in self.results if port.name == "logits"), self.results[0])

    def feeds(self, ids: ArrayLike, mask: ArrayLike | None = None) -> dict[str, np.ndarray]:
        """Everything for a first run over `ids` [batch, length]; `mask` is 0 at padding."""
        ids = np.atleast_2d(ids)
        mask = np.ones_like(ids) if mask is None else np.atleast_2d(mask)
        return self.step_feeds(ids, mask) | self.empty_cache(len(ids))

    def step_feeds(self, ids: np.ndarray, mask: np.ndarray) -> dict[str, np.ndarray]:
        """All but the cache. `mask` covers the cached tokens and then `ids`."""
        past = mask.shape[1] - ids.shape[1]
        positions = np.maximum(np.cumsum(mask, axis=1) - 1, 0)[:, past:]
        values = (
            (self.ids, ids),
            (self.mask, mask),
            (self.positions, _fit_positions(positions, self.positions)),
            (self.token_types, np.zeros_like(ids)),
            (self.cache_position, np.arange(past, mask.shape[1])),
            (self.use_cache, np.array([past > 0])),
        )
        return {
            port.name: np.ascontiguousarray(value, port.dtype) for port, value in values if port
        }

    def empty_cache(self, batch: int) -> dict[str, np.ndarray]:
        return {
            port.name: np.zeros(_empty_shape(port, batch), port.dtype)
            for port in self.cache.values()
        }


def _fit_positions(positions: np.ndarray, port: Port | None) -> np.ndarray:
    """Some graphs take one row of positions for the whole batch."""
    if port and len(port.shape) == 1:
        return positions[0]
    return positions[:1] if port and port.size(0) == 1 else positions


def _empty_shape(port: Port, batch: int) -> list[int]:
    """Of a cache's free axes the first is the batch, unless that is fixed; the last is time."""
    free = [axis for axis in range(len(port.shape)) if port.size(axis) is None]
    if len(free) not in (1, 2) or free == [0]:
        raise InputError(
            f"cannot make an empty cache for '{port.name}' of shape {list(port.shape)}: "
            "its length must be free, and its head count and head size fixed"
        )
    sizes = {free[0]: batch} | {free[-1]: 0}
    return [sizes.get(axis, port.size(axis) or 0) for axis in range(len(port.shape))]


def token_inputs(model: Any) -> TokenInputs | None:
    """Describe a session, ModelProto or GraphProto. None if it does not read token ids."""
    model = model.graph if isinstance(model, onnx.ModelProto) else model
    inputs, outputs = _ports(model)
    roles = {
        role: inputs.pop(name)
        for role, names in _ROLES.items()
        if (name := next((name for name in names if name in inputs), None))
    }
    if "ids" not in roles:
        matrices = [p for p in inputs.values() if p.dtype.kind in "iu" and len(p.shape) == 2]
        if len(matrices) != 1:
            return None
        roles["ids"] = inputs.pop(matrices[0].name)

    cache = {}
    for name in list(inputs):
        candidates = (_PAST.sub(stem, name, count=1) for stem in ("present", r"present\1"))
        present = next((other for other in candidates if other in outputs), None)
        if present and _PAST.match(name):
            cache[present] = inputs.pop(name)
    if any(_lacks_head_size(port) for port in cache.values()):
        cache = _with_head_sizes(cache, _graph_of(model))
    return TokenInputs(
        outputs=tuple(outputs.values()), cache=cache, others=tuple(inputs.values()), **roles
    )


def _ports(model: Any) -> tuple[dict[str, Port], dict[str, Port]]:
    if isinstance(model, onnx.GraphProto):
        weights = {tensor.name for tensor in model.initializer}
        inputs = [_graph_port(value) for value in model.input if value.name not in weights]
        outputs = [_graph_port(value) for value in model.output]
    else:
        inputs = [_session_port(value) for value in model.get_inputs()]
        outputs = [_session_port(value) for value in model.get_outputs()]
    return {port.name: port for port in inputs}, {port.name: port for port in outputs}


def _dtype(element: int) -> np.dtype:
    """Sequences and maps have no element type; they count as objects."""
    return np.dtype(helper.tensor_dtype_to_np_dtype(element) if element else object)


def _graph_port(value: onnx.ValueInfoProto) -> Port:
    tensor = value.type.tensor_type
    shape = (d.dim_value if d.dim_value > 0 else d.dim_param or None for d in tensor.shape.dim)
    return Port(value.name, _dtype(tensor.elem_type), tuple(shape))


def _session_port(value: Any) -> Port:
    element = getattr(TensorProto, value.type.removeprefix("tensor(").rstrip(")").upper(), 0)
    shape = (None if isinstance(size, int) and size <= 0 else size for size in value.shape)
    return Port(value.name, _dtype(element), tuple(shape))


def _graph_of(model: Any) -> onnx.GraphProto:
    if isinstance(model, onnx.GraphProto):
        return model
    # A session has no public way back to its graph.
    if path := getattr(model, "_model_path", None):
        return onnx.load(path, load_external_data=False).graph
    return onnx.load_from_string(getattr(model, "_model_bytes", None) or b"").graph


def _lacks_head_size(port: Port) -> bool:
    return len(port.shape) == 4 and port.size(3) is None and port.size(2) is None


def _with_head_sizes(cache: dict[str, Port], graph: onnx.GraphProto) -> dict[str, Port]:
    """onnxruntime-genai leaves the head size free. Each attention node's width gives it away."""
    widths = {value.name: _graph_port(value).size(-1) for value in graph.value_info}
    head_sizes = {}
    for node in graph.node:
        counts = {attribute.name: attribute.i for attribute in node.attribute}
        heads = counts.get("num_heads") or counts.get("q_num_heads")
        if not heads:
            continue
        packed = len(node.input) > 1 and not node.input[1]
        query_heads = heads + 2 * counts.get("kv_num_heads", heads) * packed
        for name, divisor in ((node.output[0], heads), (node.input[0], query_heads)):
            if width := widths.get(name):
                head_sizes.update(dict.fromkeys(node.input, width // divisor))
    return {
        present: replace(port, shape=(*port.shape[:3], head_sizes[port.name]))
        if _lacks_head_size(port) and port.name in head_sizes
        else port
        for present, port in cache.items()
    }
