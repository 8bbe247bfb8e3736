"""Bring a linear's input into the form that its weight was quantized for."""

import numpy as np

from onnxq.graph import Model, Tensor, Use
from onnxq.graph.edit import Builder, take_over
from onnxq.rewriter.passes.storing import StoredGroup
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.targets.prologue import Prologue


class LinearInputs:
    """Equal vectors are stored once, and linears that read one tensor share their nodes."""

    def __init__(self, model: Model, plan: Plan) -> None:
        self._model, self._has_prologues = model, plan.settings.fuses_linears
        self._norms = {linear: fused.norm for fused in plan.norms for linear in fused.linears}
        self._to_return = {fused.norm for fused in plan.norms if fused.is_shared}
        self._vectors: dict[tuple[str, bytes], Tensor] = {}
        self._prepared: dict[tuple[object, ...], Tensor] = {}

    def prepare(self, b: Builder, use: Use, stored: StoredGroup) -> Prologue | None:
        """Scale or reorder the activation. Returns what is left for the linear itself to do."""
        scale, order = stored.input_scale, stored.input_order
        self._add_nodes(b, use, None if self._has_prologues else scale, order)
        norm = self._norms.get(use.node)
        if not self._has_prologues or (norm is None and scale is None):
            return None

        def vector(values: np.ndarray | float, neutral: float) -> Tensor | None:
            whole = np.broadcast_to(values, use.k) * (1 if scale is None else scale)
            # A norm treats every channel alike, so it may come after the reordering.
            whole = whole if order is None else whole[order]
            return None if np.all(whole == neutral) else self._constant(b, whole.astype(np.float32))

        if norm is None:
            return Prologue(gain=vector(1.0, 1))
        gain, shift = vector(norm.gain, 1), vector(norm.shift, 0)
        return Prologue(norm.kind, norm.epsilon, gain, shift, returned=norm in self._to_return)

    def hand_over(self, b: Builder, use: Use, stored: StoredGroup, normed: Tensor) -> None:
        """Give the other readers of a linear's norm the value that the linear returns."""
        norm, scale = self._norms[use.node], stored.input_scale
        self._to_return.remove(norm)
        assert use.dtype is not None
        if scale is not None:  # which went into the gain and the shift
            normed = b.op("Div", normed, b.cast(self._constant(b, scale), scale.dtype, use.dtype))
        norm.output.dtype, norm.output.declare = use.dtype, True
        take_over(normed, norm.output)

    def _add_nodes(
        self, b: Builder, use: Use, scale: np.ndarray | None, order: np.ndarray | None
    ) -> None:
        factors = None if scale is None else self._constant(b, scale)
        indices = None if order is None else self._constant(b, order.astype(np.int32))
        x = use.input
        assert use.dtype is not None
        key = (b.graph, x, factors, indices)
        if key not in self._prepared:
            x = b.op("Mul", x, b.cast(factors, factors.dtype, use.dtype)) if factors else x
            self._prepared[key] = b.op("Gather", x, indices, axis=-1) if indices else x
        use.node.inputs[use.input_slot] = self._prepared[key]

    def _constant(self, b: Builder, values: np.ndarray) -> Tensor:
        key = (values.dtype.name, values.tobytes())
        if key not in self._vectors:
            self._vectors[key] = Builder(self._model, self._model.graph, b.prefix).constant(values)
        return self._vectors[key]
