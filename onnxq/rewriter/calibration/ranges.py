"""The range that activations take on the calibration data, for static scales."""

from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Model, Tensor
from onnxq.graph.ir import producer
from onnxq.model.interface import Interface, Sample, real_rows
from onnxq.running.probing.pieces import cut_graph
from onnxq.running.probing.spilling import States
from onnxq.terminal import progress


def activation_ranges(
    model: Model, tensors: Iterable[Tensor], samples: Sequence[Sample], provider: str = "cpu"
) -> dict[Tensor, tuple[float, float]]:
    """The lowest and highest value of each tensor in the float model, widened to hold 0."""
    ranges = {}
    for tensor, arrays in tensor_values(model, tensors, samples, provider):
        parts = map(real_rows, arrays, samples)
        ends = np.array([(part.min(initial=0), part.max(initial=0)) for part in parts], float)
        if not np.isfinite(ends).all():
            raise InputError(f"'{tensor.name}' holds NaN or infinity on the calibration data")
        ranges[tensor] = (float(ends.min()), float(ends.max()))
    return ranges


def tensor_values(
    model: Model,
    tensors: Iterable[Tensor],
    samples: Sequence[Sample],
    provider: str,
    title: str = "Measuring activations",
) -> Iterator[tuple[Tensor, list[np.ndarray]]]:
    """Each tensor, in the order that they are computed, with its value for each sample."""
    position = {t: index for index, node in enumerate(model.graph.nodes) for t in node.outputs}
    ordered = sorted(dict.fromkeys(tensors), key=lambda tensor: position.get(tensor, -1))
    for tensor in ordered:
        is_outer_input = producer(tensor) is None and (
            tensor in model.graph.inputs or tensor in model.graph.initializers
        )
        if tensor not in position and not is_outer_input:
            raise InputError(f"'{tensor.name}' is inside a subgraph, so it has no static scale")

    interface = Interface(model.proto.graph)
    states = States([interface.feeds(sample) for sample in samples])
    pieces = cut_graph(model, [[tensor] for tensor in ordered], provider=provider)
    with progress(title, len(pieces)) as advance:
        for tensor, piece in zip(ordered, pieces, strict=True):
            states = states.after(piece.run)
            piece.close()
            yield tensor, [state[tensor.name] for state in states]
            advance(1)
