"""Decide, group by group, whether the data can be trusted and whether calibration helped."""

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from onnxq.errors import some, warn
from onnxq.rewriter.calibration.moments import Moments
from onnxq.rewriter.calibration.solving import Calibrated, solve, uncalibrated
from onnxq.rewriter.plan import WeightJob

ROWS_PER_CHANNEL = 4  # of data, below which calibration starts to learn the sample's accidents
_REPETITIVE = 0.5  # with a smaller share of novel rows, held-out ones are likely to be repeats
_NO_BETTER = ", which did better on held-out data"


class Verdict(NamedTuple):
    """Whether calibration helped the weights that read one input."""

    names: list[str]
    rows: int
    width: int
    has_won: bool | None  # None if calibration was not tried


class Judge:
    """Calibrates only where the data can show that this helps, and says where it did not."""

    def __init__(self, novelty: float) -> None:
        self._novelty = novelty
        self.verdicts: list[Verdict] = []

    def best(
        self, jobs: list[WeightJob], rows: np.ndarray, moments: Moments, may_scale: bool
    ) -> list[Calibrated]:
        names, width = [f"'{job.weight.name}'" for job in jobs], rows.shape[1]
        verdict = Verdict(names, moments.rows, width, None)
        if self._novelty < _REPETITIVE:
            moments = replace(moments, rows=self._distinct(moments.rows))
        only_repeats = self._novelty < _REPETITIVE and moments.rows < width
        if only_repeats or not len(moments.held_inputs):
            self.verdicts.append(verdict)
            return [uncalibrated(job) for job in jobs]
        results, has_won = solve(jobs, rows, moments, may_scale)
        self.verdicts.append(verdict._replace(has_won=has_won))
        return results

    def _distinct(self, rows: int) -> int:
        return round(rows * self._novelty)

    def report(self) -> None:
        # Scarcity goes by the layers that see every token: a pooled head gets one row a sample.
        most = max((verdict.rows for verdict in self.verdicts), default=0)
        width = max((v.width for v in self.verdicts if v.rows == most), default=0)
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
        for has_won, why in ((None, " for lack of data"), (False, _NO_BETTER)):
            if names := [name for v in self.verdicts if v.has_won is has_won for name in v.names]:
                notes.append(f"{some(names, 3)} stayed uncalibrated{why}")
        if notes:
            warn("; ".join(notes))
