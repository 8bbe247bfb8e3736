"""Insert rounding so that only a site's own readers see it. Equal roundings share their nodes."""

from collections.abc import Mapping
from dataclasses import replace

from onnxq.graph import Model, Tensor, Variable
from onnxq.graph.edit import Builder, take_over
from onnxq.graph.ir import producer
from onnxq.graph.names import rounding_scope
from onnxq.rewriter.plan import Plan, RoundedEdge
from onnxq.rewriter.targets import Target
from onnxq.rewriter.targets.protocol import Rounding

Ranges = Mapping[Tensor, tuple[float, float]]


def round_activations(model: Model, plan: Plan, ranges: Ranges) -> None:
    """`ranges` has the calibrated range of each tensor that gets a static scale."""
    for edge in plan.edges:
        _round_edge(model, plan.settings.target, edge, ranges.get(edge.tensor))


def _round_edge(
    model: Model, target: Target, edge: RoundedEdge, value_range: tuple[float, float] | None
) -> None:
    maker = producer(edge.tensor)
    source = free_the_name(model, edge.tensor) if None in edge.chains else edge.tensor
    made: dict[tuple[object, ...], Tensor] = {}
    # The graph's output comes last, so that it can take over a result that the others share.
    for reader, chain in sorted(edge.chains.items(), key=lambda item: item[0] is None):
        node = reader[0] if reader else maker
        assert node is not None
        builder = Builder(model, node.graph, rounding_scope(edge.tensor.name))
        value = source
        for index, rounding in enumerate(chain):
            key = (node.graph, *chain[: index + 1])
            if key not in made:
                made[key] = target.round(
                    builder, value, edge.dtype, _with_range(rounding, value_range)
                )
            value = made[key]
        if reader:
            node.inputs[reader[1]] = value
        else:
            take_over(builder.op("Identity", value), edge.tensor)


def _with_range(rounding: Rounding, value_range: tuple[float, float] | None) -> Rounding:
    return replace(rounding, value_range=value_range) if rounding.format.static else rounding


def free_the_name(model: Model, output: Tensor) -> Tensor:
    """Move a graph output's producer and readers to a new tensor, to free its name."""
    unrounded = Variable(model.fresh_name(f"{output.name}/unrounded"), output.dtype, output.shape)
    node = producer(output)
    assert node is not None
    node.outputs[node.outputs.index(output)] = unrounded
    for reader in list(output.outputs):
        reader.inputs[reader.inputs.index(output)] = unrounded
    return unrounded
