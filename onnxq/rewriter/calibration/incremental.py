"""The loop's steps for a graph that has no KV cache, without redoing every MatMul.

In a causal model, a MatMul's rows for earlier tokens never change. So each runs on the newest token
alone, and only the cheap nodes between them see the whole text. Keys and values are remembered;
the earlier rows of the other MatMuls cannot reach the newest token, and are left as zeros.
"""

from collections.abc import Sequence

import numpy as np

from onnxq.analysis.weights import find_weights
from onnxq.decoding.steps import Carried, HostScores, Row, Scores, Steps, carried_by
from onnxq.errors import InputError
from onnxq.graph import Linear, Model, Use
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


class IncrementalModel(Steps):
    """Raises InputError from `run` if the graph's MatMuls do not have a row for each token."""

    def __init__(self, model: Model, logits: str) -> None:
        self._interface, self._logits = Interface(model.proto.graph), logits
        super().__init__(self._interface, chunk=1)
        self.chunk = 1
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
        self._matmuls = [
            Piece(model, [use.output for use in stage.uses], {stage.input}.__contains__)
            for stage in self._stages
        ]

    def run(self, first: int, rows: Sequence[Row], ids: list[list[int]], scored: int) -> Scores:
        position = len(rows[0].tokens)
        texts = np.array([row.tokens + new for row, new in zip(rows, ids, strict=True)])
        texts = np.resize(texts, (self.inputs.fixed_batch or len(rows), position + 1))
        room = (self.inputs.fixed_length or position + 1) - (position + 1)
        history = carried_by(rows) if position else {}
        logits = self.step(np.pad(texts, ((0, 0), (0, room))), position, history)
        carried = Carried(history, len(rows))
        for row in rows:
            row.carried = carried
        return HostScores(logits[:, None])

    def step(self, ids: np.ndarray, position: int, history: dict[str, np.ndarray]) -> np.ndarray:
        """The logits after `ids[:, position]`. Updates `history`, the outputs that are kept."""
        values: Values = self._interface.feeds({IDS: ids})
        for stage, piece, matmuls in zip(self._stages, self._pieces, self._matmuls, strict=True):
            values = dict(piece.run(values))
            inputs = values[stage.input.name]
            if inputs.shape[:-1] not in (ids.shape, (ids.size,)):
                raise InputError(f"'{stage.input.name}' does not have a row for each token")
            newest = inputs.reshape(*ids.shape, -1)[:, position]
            newest = np.ascontiguousarray(newest[:, None] if inputs.ndim == 3 else newest)
            outputs = matmuls.run({stage.input.name: newest})
            for use in stage.uses:
                row = outputs[use.output.name].reshape(len(ids), -1)
                whole = np.zeros((*ids.shape, row.shape[1]), row.dtype)
                whole[:, position] = row
                if use not in self._forgetful:
                    if position:
                        earlier = history[use.output.name][: len(ids), :position]
                        whole[: len(earlier), :position] = earlier
                    history[use.output.name] = whole
                values[use.output.name] = whole.reshape(*inputs.shape[:-1], -1)
        return self._last.run(values)[self._logits][:, position]


def _is_rowwise(model: Model, use: Use) -> bool:
    if not isinstance(use, Linear):
        return False
    spelling = use.spelling
    if spelling.opaque or spelling.transpose_input or spelling.transpose_output:
        return False
    return all(
        t is use.input or not t.name or model.constants.is_constant(t) for t in use.node.inputs
    )
