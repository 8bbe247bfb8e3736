"""Store a filter as INT8, behind nodes that a runtime folds into the float tensor as it loads.

The nodes are Cast, Mul and Reshape for every target. ONNX Runtime never folds DequantizeLinear: it
would run that each time, and lose the layouts and fusions that need a constant weight.
"""

import numpy as np

from onnxq.graph import Filter, Graph, Model, Tensor
from onnxq.graph.edit import Builder
from onnxq.graph.ir import producer
from onnxq.graph.save import Store
from onnxq.quant import QuantizedWeight
from onnxq.rewriter.plan import WeightJob
from onnxq.rewriter.targets.protocol import StoredWeight, add_initializer


def store_filter(b: Builder, data: Store, weight: QuantizedWeight) -> StoredWeight:
    """The codes have one block to a row, so that the scales broadcast."""
    signed = (weight.codes ^ np.uint8(weight.packing.middle)).view(np.int8)
    return StoredWeight(
        codes=add_initializer(b, data, "codes", signed.reshape(-1, weight.block_size)),
        scales=add_initializer(b, data, "scales", weight.scales.reshape(-1, 1)),
        zeros=None,
        n=weight.n,
        k=weight.k,
        bits=weight.bits,
        block_size=weight.block_size,
        scale_type=weight.scales.dtype,
    )


def expand_filter(model: Model, job: WeightJob, stored: StoredWeight) -> None:
    weight, dtype = job.weight, job.uses[0].dtype
    assert isinstance(weight, Filter) and dtype is not None
    b = Builder(model, _home(weight), weight.name)
    # In float32, since only nodes with a CPU kernel are folded.
    levels = b.cast(stored.codes, np.int8, np.float32)
    blocks = b.op("Mul", levels, b.cast(stored.scales, stored.scale_type, np.float32))
    values = b.cast(_in_source_layout(b, blocks, weight), np.float32, dtype)
    for use in job.uses:
        use.node.inputs[use.slot] = values


def _in_source_layout(b: Builder, rows: Tensor, weight: Filter) -> Tensor:
    outputs, inputs, *kernel = weight.shape
    if not weight.transposed or weight.groups == 1:
        values = b.op("Reshape", rows, list(weight.shape))
        swapped = [1, 0, *range(2, len(weight.shape))]
        return b.op("Transpose", values, perm=swapped) if weight.transposed else values
    by_group = b.op("Reshape", rows, [weight.groups, outputs // weight.groups, inputs, -1])
    values = b.op("Transpose", by_group, perm=[0, 2, 1, 3])
    return b.op("Reshape", values, [weight.groups * inputs, -1, *kernel])


def _home(weight: Filter) -> Graph:
    """The graph that held the float tensor, where a runtime's fusions will look for it."""
    if node := producer(weight.root):
        return node.graph
    graph = weight.uses[0].node.graph
    while graph.parent and weight.root not in graph.initializers:
        graph = graph.parent
    return graph
