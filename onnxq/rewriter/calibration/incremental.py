"""Next-token logits from a graph that has no KV cache, without redoing every product.

In a causal model, earlier tokens' products never change. So each product runs on the newest token
alone, and only the cheap nodes between them see the whole text. Keys and values are remembered;
the earlier rows of the other products cannot reach the newest token, and are left as zeros.
"""

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Model, Product, Use, find_weights
from onnxq.model.interface import IDS, Interface
from onnxq.rewriter.calibration.stages import find_stages
from onnxq.running.probing.pieces import Piece, Values, cut_graph
from onnxq.tagging import tag

_FORGETFUL_SITES = (
    "attn_q",
    "attn_proj",
    "mlp_gate",
    "mlp_up",
    "mlp_gate_up",
    "mlp_down",
    "lm_head",
)

History = dict[Product, np.ndarray]  # outputs so far, as [batch, length, N]


class IncrementalModel:
    """Raises InputError from `step` if the graph's products do not have a row for each token."""

    def __init__(self, model: Model, logits: str) -> None:
        self._interface, self._logits = Interface(model.proto.graph), logits
        weights = find_weights(model)
        uses = (use for weight in weights if not weight.reason for use in weight.uses)
        self._stages = find_stages(model, (use for use in uses if _is_rowwise(model, use)))
        self._forgetful = {s.use for s in tag(model, weights) if s.name in _FORGETFUL_SITES}
        output = next(tensor for tensor in model.graph.outputs if tensor.name == logits)
        *self._pieces, self._last = cut_graph(
            model,
            [*([stage.input] for stage in self._stages), [output]],
            supplied=[[use.output for use in stage.uses] for stage in self._stages],
        )
        self._products = [
            Piece(model, [use.output for use in stage.uses], {stage.input}.__contains__)
            for stage in self._stages
        ]

    def step(self, ids: np.ndarray, position: int, history: History) -> np.ndarray:
        """Logits [batch, vocabulary] after `ids[:, position]`. Positions must come in order."""
        values: Values = self._interface.feeds({IDS: ids})
        for stage, piece, products in zip(self._stages, self._pieces, self._products, strict=True):
            values = dict(piece.run(values))
            inputs = values[stage.input.name]
            if inputs.shape[:-1] not in (ids.shape, (ids.size,)):
                raise InputError(f"'{stage.input.name}' does not have a row for each token")
            newest = inputs.reshape(*ids.shape, -1)[:, position]
            newest = np.ascontiguousarray(newest[:, None] if inputs.ndim == 3 else newest)
            outputs = products.run({stage.input.name: newest})
            for use in stage.uses:
                row = outputs[use.output.name].reshape(len(ids), -1)
                whole = np.zeros((*ids.shape, row.shape[1]), row.dtype)
                whole[:, position] = row
                if use not in self._forgetful:
                    if position:
                        whole[:, :position] = history[use][:, :position]
                    history[use] = whole
                values[use.output.name] = whole.reshape(*inputs.shape[:-1], -1)
        logits: np.ndarray = self._last.run(values)[self._logits]
        return logits[:, position]


def _is_rowwise(model: Model, use: Use) -> bool:
    if not isinstance(use, Product):
        return False
    spelling = use.spelling
    if spelling.opaque or spelling.transpose_input or spelling.transpose_output:
        return False
    return all(
        t is use.input or not t.name or model.constants.is_constant(t) for t in use.node.inputs
    )
