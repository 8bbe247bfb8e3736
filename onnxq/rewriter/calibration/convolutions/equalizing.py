"""Give each channel a factor, so that one scale suits all the channels of a tensor.

A Conv's channels often differ a hundredfold in range, and the integer kernels take one scale for
them all. But the Conv that makes a tensor can multiply each channel by a factor for nothing, the
factor passes through Relu, Add, pools and Concat, and the Convs that read it divide their weights
by it. So channels that such nodes join, as along a residual stream, share a factor.
"""

from collections.abc import Mapping, Sequence

import numpy as np
from scipy.sparse import coo_array
from scipy.sparse.csgraph import connected_components

from onnxq.graph import Tensor
from onnxq.graph.ir import producer
from onnxq.rewriter.calibration.convolutions.profiles import Profile
from onnxq.rewriter.plan.convolutions import GATES
from onnxq.rewriter.plan.records import IntegerOp

Vectors = dict[Tensor, np.ndarray]  # a number for each channel

# How far ranges are evened out. All the way would make the readers' weights uneven in their turn.
_STRENGTH = 0.75
# Factors lie around this, which suits float16 too. A runtime would drop a Mul by a lone 1.
_TYPICAL_FACTOR = 2
_LEAST_COST = 1e-4  # as a share of the mean


def error_costs(ops: Sequence[IntegerOp], profiles: Mapping[Tensor, Profile]) -> Vectors:
    """What a squared error in each channel costs, passed backwards through the squared weights.

    Where a tensor leaves for float nodes, all its channels count alike.
    """
    nodes = {op.node for op in ops}
    costs: Vectors = {tensor: np.zeros(len(own.energy)) for tensor, own in profiles.items()}
    for op in reversed(ops):
        profile, cost = profiles[op.output], costs[op.output]
        if op.output.is_output or not nodes.issuperset(op.output.outputs) or not cost.any():
            cost += 1 / (profile.energy.sum() or 1.0)
        if op.result.rectifier:  # which passes no error on where it gives 0
            cost = cost * (profile.nonzero + 0.05)
        if op.job:
            weight, groups = op.job.weight, op.node.attrs.get("group", 1)
            channels = len(costs[op.inputs[0]]) // groups
            rows = (
                weight.values()
                .astype(np.float32)
                .reshape(groups, -1, channels, weight.k // channels)
            )
            squares = np.einsum("gnct,gnct->gnc", rows, rows)
            parts = [np.einsum("gnc,gn->gc", squares, cost.reshape(groups, -1)).ravel()]
        elif op.node.is_op("Concat"):
            parts = np.split(cost, np.cumsum([len(costs[t]) for t in op.inputs])[:-1])
        else:
            parts = [cost] * len(op.inputs)
        for tensor, part in zip(op.inputs, parts, strict=True):
            costs[tensor] += part
    return {t: np.maximum(cost, _LEAST_COST * (cost.mean() or 1.0)) for t, cost in costs.items()}


def channel_factors(
    ops: Sequence[IntegerOp], profiles: Mapping[Tensor, Profile], costs: Vectors
) -> Vectors:
    """Each channel is scaled by what its error costs, and those that then stand out are lowered."""
    places, families = _shared_factors(ops, profiles)
    gains, peaks = np.zeros(len(families)), np.zeros(len(families))
    for tensor, place in places.items():
        np.add.at(gains, place, costs[tensor])
    gains = np.sqrt(gains)
    for tensor, place in places.items():
        weighed = profiles[tensor].peaks * gains[place]
        typical = np.median(weighed[weighed > 0]) if weighed.any() else 1.0
        np.maximum.at(peaks, place, weighed / typical)
    factors = gains / np.maximum(peaks, 1) ** _STRENGTH  # a quiet channel may wake up

    # The grid's top does a Clip's work, so no channel's top may lie above the Clip's.
    for op in (op for op in ops if np.isfinite(op.result.ceiling)):
        place = places[op.output]
        top = np.max(factors[place] * profiles[op.output].peaks)
        np.maximum.at(factors, place, top / op.result.ceiling)
    means = np.bincount(families, np.log(factors)) / np.bincount(families)
    factors *= _TYPICAL_FACTOR / np.exp(means)[families]
    unscaled = [families[places[tensor][0]] for op in ops for tensor in _unscaled(op)]
    factors[np.isin(families, unscaled)] = 1
    return {tensor: factors[place] for tensor, place in places.items()}


def _shared_factors(
    ops: Sequence[IntegerOp], profiles: Mapping[Tensor, Profile]
) -> tuple[Vectors, np.ndarray]:
    """The number of each channel's factor, and each factor's family: those that share tensors."""
    ends = np.cumsum([len(profile.energy) for profile in profiles.values()])
    channels = dict(zip(profiles, np.split(np.arange(ends[-1]), ends[:-1]), strict=True))
    links = []
    for op in (op for op in ops if not op.job):
        sources = [channels[tensor] for tensor in _passed_on(op)]
        if op.node.is_op("Concat"):
            sources = [np.concatenate(sources)]
        links += [(source, channels[op.output]) for source in sources]
    numbers = _joined(ends[-1], links)
    places = {tensor: numbers[own] for tensor, own in channels.items()}
    return places, _joined(numbers.max() + 1, [(own[1:], own[:-1]) for own in places.values()])


def _joined(count: int, links: list[tuple[np.ndarray, np.ndarray]]) -> np.ndarray:
    """A number for each of `count` items, which linked items share."""
    pairs = np.concatenate([np.empty((2, 0), int), *map(np.stack, links)], axis=1)
    graph = coo_array((np.ones(pairs.shape[1]), tuple(pairs)), shape=(count, count))
    return connected_components(graph, directed=False)[1]


def _unscaled(op: IntegerOp) -> list[Tensor]:
    """The tensors that an op needs without factors."""
    if op.job:
        return []
    passed = _passed_on(op)
    return [t for t in op.inputs if t not in passed] + ([] if passed else [op.output])


def _passed_on(op: IntegerOp) -> list[Tensor]:
    """The inputs whose factors come out in the op's result."""
    if op.node.is_op("Sigmoid"):
        return []
    if not op.node.is_op("Mul"):
        return op.inputs
    gated = [tensor for tensor in op.inputs if not _is_gate(tensor)]
    return gated if len(gated) == 1 else []


def _is_gate(tensor: Tensor) -> bool:
    maker = producer(tensor)
    return maker is not None and maker.is_op(*GATES)
