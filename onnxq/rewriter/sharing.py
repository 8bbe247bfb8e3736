"""Quantize a weight once, however many of a model's graphs hold it.

It is known by its values, since each graph has its own name for it.
"""

import hashlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from onnxq.graph import Model
from onnxq.quant import QuantizedWeight, WeightFormat
from onnxq.quant.weight import row_chunks
from onnxq.rewriter import quantizing
from onnxq.rewriter.journal import Journal
from onnxq.rewriter.passes.storing import Quantized
from onnxq.rewriter.plan import Plan, WeightGroup, WeightJob


class _Done(NamedTuple):
    weight: QuantizedWeight
    input_scale: np.ndarray | None
    statistics: dict[str, Any]


Finished = dict[tuple[bytes, WeightFormat], _Done]


class SharedWeights:
    """One graph's weights. Those that are `finished` are reused, and the rest are added to them."""

    def __init__(
        self, model: Model, plan: Plan, finished: Finished, journal: Journal, dry_run: bool
    ) -> None:
        self._model, self._finished, self._dry_run = model, finished, dry_run
        self._journal = journal
        self._keys = {job: (_digest(job), job.format) for job in plan.jobs}
        self.reused = {
            job: finished[self._keys[job]]
            for group in plan.groups
            if self._is_finished(group)
            for job in group.jobs
        }
        self._rest = replace(
            plan,
            jobs=[job for job in plan.jobs if job not in self.reused],
            groups=[group for group in plan.groups if group.jobs[0] not in self.reused],
        )
        samples = quantizing.load_calibration(
            model, self._rest, check_only=dry_run, journal=journal
        )
        self.samples = None if dry_run else samples

    def _is_finished(self, group: WeightGroup) -> bool:
        """A group is one node, so its weights must also have been fitted to one input scale."""
        found = [self._finished.get(self._keys[job]) for job in group.jobs]
        scales: list[Any] = [done.input_scale for done in found if done]
        if len(scales) < len(found) or not all(np.array_equal(scales[0], s) for s in scales):
            return False
        return scales[0] is None or all(job.direct for job in group.jobs)

    def quantize(self, statistics: quantizing.Statistics) -> Iterator[Quantized]:
        for job, done in self.reused.items():
            if done.statistics:
                statistics[job] = done.statistics
            yield job, done.weight, done.input_scale
        if self._dry_run:
            results = self._marked_blanks()
        else:
            results = quantizing.quantized_weights(
                self._model, self._rest, self.samples, statistics, self._journal
            )
        for job, weight, input_scale in results:
            self._finished[self._keys[job]] = _Done(weight, input_scale, statistics.get(job, {}))
            yield job, weight, input_scale

    def _marked_blanks(self) -> Iterator[Quantized]:
        """Blank weights of one shape would be stored once, and a dry run's size be too small."""
        for job, weight, input_scale in quantizing.blank_weights(self._rest):
            mark = np.unpackbits(np.frombuffer(self._keys[job][0], np.uint8))
            for array in (weight.codes, weight.scales, weight.zeros):
                if array is not None:
                    array.flat[: len(mark)] = mark
            yield job, weight, input_scale


def _digest(job: WeightJob) -> bytes:
    values = job.weight.values()
    digest = hashlib.sha256(repr((values.shape, values.dtype, job.expanded)).encode())
    for rows in row_chunks(*values.shape):
        digest.update(values[rows].tobytes())
    return digest.digest()
