"""Quantize a weight once, however many of a model's graphs hold it.

It is known by its values, since each graph has its own name for it.
"""

import hashlib
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnxq.quant import QuantizedWeight, WeightFormat
from onnxq.quant.weight import row_chunks
from onnxq.rewriter.passes.storing import Quantized
from onnxq.rewriter.plan import Plan, WeightGroup, WeightJob
from onnxq.rewriter.quantizing import Statistics


class _Done(NamedTuple):
    weight: QuantizedWeight
    input_scale: np.ndarray | None
    statistics: dict[str, Any]


def weight_digests(plans: Sequence[Plan]) -> dict[WeightJob, bytes]:
    """Equal for equal weights. A lone graph shares with none, so its weights are not read."""
    # An integer Conv's codes suit the grids of its own graph.
    jobs = (job for plan in plans for job in plan.jobs if not job.integer)
    return {job: _digest(job) for job in jobs} if len(plans) > 1 else {}


class SharedWeights:
    """The results that one graph leaves for the later ones."""

    def __init__(self, plans: Sequence[Plan]) -> None:
        self._keys = {job: (digest, job.format) for job, digest in weight_digests(plans).items()}
        self._holders = Counter(self._keys.values())
        self._finished: dict[tuple[bytes, WeightFormat], _Done] = {}
        self._blank_graphs = 0

    def remaining(self, plan: Plan) -> Plan:
        """The plan without the weights that are finished already."""
        groups = [group for group in plan.groups if not self._is_finished(group)]
        jobs = {job for group in groups for job in group.jobs}
        return replace(plan, jobs=[job for job in plan.jobs if job in jobs], groups=groups)

    def _is_finished(self, group: WeightGroup) -> bool:
        """A group is one node, so its weights must also have been fitted to one input scale."""
        if not all(self._keys.get(job) in self._finished for job in group.jobs):
            return False
        scales: list[Any] = [self._finished[self._keys[job]].input_scale for job in group.jobs]
        if not all(np.array_equal(scales[0], scale) for scale in scales):
            return False
        return scales[0] is None or all(job.direct for job in group.jobs)

    def results(
        self, plan: Plan, remaining: Plan, new: Iterable[Quantized], statistics: Statistics
    ) -> Iterator[Quantized]:
        """All of a plan's results: the finished ones, and then the `new` ones of `remaining`."""
        own = set(remaining.jobs)
        for job in (job for group in plan.groups for job in group.jobs if job not in own):
            done = self._finished[self._keys[job]]
            if done.statistics:
                statistics[job] = done.statistics
            yield job, done.weight, done.input_scale
        for job, weight, input_scale in new:
            if job in self._keys and self._holders[self._keys[job]] > 1:
                done = _Done(weight, input_scale, statistics.get(job, {}))
                self._finished[self._keys[job]] = done
            yield job, weight, input_scale

    def told_apart(self, blanks: Iterable[Quantized]) -> Iterator[Quantized]:
        """Mark blank weights, or those of one shape would be stored once and count too little."""
        self._blank_graphs += 1
        for job, weight, input_scale in blanks:
            if job in self._keys:
                mark = np.unpackbits(np.frombuffer(self._keys[job][0], np.uint8))
                for array in (weight.codes, weight.scales, weight.zeros):
                    if array is not None:
                        array.flat[: len(mark)] = mark
                if input_scale is not None:
                    input_scale[-1] = self._blank_graphs
            yield job, weight, input_scale


def _digest(job: WeightJob) -> bytes:
    values = job.weight.values()
    digest = hashlib.sha256(repr((values.shape, values.dtype, job.is_filter)).encode())
    for rows in row_chunks(*values.shape):
        digest.update(values[rows].tobytes())
    return digest.digest()
