"""Decide, group by group, whether the data can be trusted and whether calibration helped."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np

from onnxq.errors import some, warn
from onnxq.rewriter.calibration.moments import Moments
from onnxq.rewriter.calibration.solving import Calibrated, solve, uncalibrated

if TYPE_CHECKING:
    from onnxq.rewriter.plan import WeightJob

ROWS_PER_CHANNEL = 4  # of data, below which calibration starts to learn the sample's accidents
_REPETITIVE = 0.5  # with a smaller share of novel rows, held-out ones are likely to be repeats


class Judge:
    """Calibrates only where the data can show that this helps, and says where it did not."""

    def __init__(self, novelty: float) -> None:
        self._novelty = novelty
        self._data_seen: list[tuple[int, int]] = []  # each layer's rows, and its width
        self._untested: list[str] = []
        self._no_better: list[str] = []

    def best(
        self, jobs: list[WeightJob], rows: np.ndarray, moments: Moments, may_scale: bool
    ) -> list[Calibrated]:
        names, width = [f"'{job.weight.name}'" for job in jobs], rows.shape[1]
        self._data_seen.append((moments.rows, width))
        if self._novelty < _REPETITIVE:
            moments = replace(moments, rows=self._distinct(moments.rows))
        only_repeats = self._novelty < _REPETITIVE and moments.rows < width
        if only_repeats or not len(moments.held_inputs):
            self._untested += names
            return [uncalibrated(job) for job in jobs]
        results, has_won = solve(jobs, rows, moments, may_scale)
        if not has_won:
            self._no_better += names
        return results

    def _distinct(self, rows: int) -> int:
        return round(rows * self._novelty)

    def report(self) -> None:
        # Scarcity goes by the layers that see every token: a pooled head gets one row a sample.
        most = max((rows for rows, _ in self._data_seen), default=0)
        width = max((width for rows, width in self._data_seen if rows == most), default=0)
        amount, wanted = f"{most:,} tokens (or rows)", ROWS_PER_CHANNEL * width
        if self._novelty < _REPETITIVE:
            most = self._distinct(most)
            amount += f", so repetitive that they count as {most:,},"
        notes = []
        if most < wanted:
            notes.append(
                f"too little calibration data: {amount} for a layer with {width:,} inputs. "
                f"At least {wanted:,} are wanted"
            )
        if self._untested:
            notes.append(f"{some(self._untested, 3)} stayed uncalibrated for lack of data")
        if self._no_better:
            names = some(self._no_better, 3)
            notes.append(f"{names} stayed uncalibrated, which did better on held-out data")
        if notes:
            warn("; ".join(notes))
