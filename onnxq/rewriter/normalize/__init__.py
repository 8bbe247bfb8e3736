"""Put a model in the forms that the planner reads. What it computes stays the same."""

from onnxq.graph import Model
from onnxq.graph.opset import raise_opset
from onnxq.graph.spell_out_experts import spell_out_experts
from onnxq.rewriter.normalize.convolutions import fold_into_convolutions
from onnxq.rewriter.normalize.runtime_ops import open_runtime_ops
from onnxq.rewriter.settings import Settings


def normalize(model: Model, settings: Settings) -> Model:
    """A model whose experts and fused BERT ops are plain MatMuls; this one, if it is so already."""
    model = open_runtime_ops(spell_out_experts(model), settings)
    return fold_into_convolutions(model) if settings.integer_convolutions else model


def with_opset(model: Model, least: int) -> Model:
    return raise_opset(model, least) if least > model.opset else model
