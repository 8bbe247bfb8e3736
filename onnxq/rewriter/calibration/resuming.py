"""A stage's results as arrays in the journal, so that an interrupted run need not fit it again."""

import json
from collections.abc import Callable

import numpy as np

from onnxq.quant import QuantizedWeight
from onnxq.rewriter.calibration.judging import Judge, Verdict
from onnxq.rewriter.calibration.solving import Calibrated
from onnxq.rewriter.journal import Arrays, Journal
from onnxq.rewriter.plan import WeightJob


def journaled(
    journal: Journal,
    name: str,
    jobs: list[WeightJob],
    judge: Judge,
    fit: Callable[[], list[Calibrated]],
) -> list[Calibrated]:
    """What `fit` gives for these jobs. Either way, the judge has its verdicts on them."""
    if arrays := journal.recall(name):
        records, verdicts = json.loads(arrays["record"].item())
        judge.verdicts += map(Verdict._make, verdicts)
        return [_restored(jobs, arrays, *record) for record in records]

    first = len(judge.verdicts)
    results, records, arrays = fit(), [], {}
    for job, weight, input_scale in results:
        place, fields = jobs.index(job), vars(weight) | {"input_scale": input_scale}
        arrays |= {f"{place}.{k}": v for k, v in fields.items() if isinstance(v, np.ndarray)}
        records.append((place, {k: v for k, v in fields.items() if f"{place}.{k}" not in arrays}))
    journal.keep(name, arrays | {"record": np.array(json.dumps([records, judge.verdicts[first:]]))})
    return results


def _restored(jobs: list[WeightJob], arrays: Arrays, place: int, fields: dict) -> Calibrated:
    prefix = f"{place}."
    fields |= {k.removeprefix(prefix): v for k, v in arrays.items() if k.startswith(prefix)}
    input_scale = fields.pop("input_scale")
    return Calibrated(jobs[place], QuantizedWeight(**fields), input_scale)
