"""Running the written file against torch."""

import math
from pathlib import Path
from typing import Any

import numpy as np

from onnxq.errors import CheckFailed, InputError, require
from onnxq.exporting.subject import Subject, Trial
from onnxq.running.runtime import library_path, ort_errors

# Limits on the relative error. In float16, rounding alone takes a 30-layer model to about 0.02.
_TOLERANCES = {"float32": 1e-3, "float16": 0.1}


def stock_session(path: Path, library: bool = False) -> Any:
    """An export has to run on ONNX Runtime as it comes, unless only the op `library` suits it."""
    runtime = require("onnxruntime", "cpu")
    options = runtime.SessionOptions()
    options.log_severity_level = 4  # errors arrive as exceptions
    options.add_session_config_entry("session.intra_op.allow_spinning", "0")  # torch runs between
    options.add_session_config_entry("session.disable_prepacking", "1")  # it copies each weight
    # Or it fuses the qdq target's ops into a MatMul that rounds activations to int8.
    options.add_session_config_entry("session.qdq_matmulnbits_accuracy_level", "0")
    if library:
        options.register_custom_ops_library(library_path())
    return runtime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def check(
    path: Path, subject: Subject, dtype: str, *, library: bool = False
) -> list[dict[str, Any]]:
    """The worst error of each case. One that rounding cannot explain raises CheckFailed."""
    tolerance = _TOLERANCES[dtype]
    errors: dict[str, float] = {}
    try:
        with ort_errors("the exported model does not run"):
            for trial in subject.trials(stock_session(path, library)):
                errors[trial.case] = max(errors.get(trial.case, 0.0), _judge(trial, tolerance))
    except InputError as error:  # the fault is the export's, and not the user's
        raise CheckFailed(str(error)) from error
    return [{"case": case, "error": error} for case, error in errors.items()]


def _judge(trial: Trial, tolerance: float) -> float:
    place = f"the export differs from torch in '{trial.output}' ({trial.case})"
    if trial.actual.shape != trial.expected.shape:
        shapes = f"{list(trial.actual.shape)}, not {list(trial.expected.shape)}"
        raise CheckFailed(f"{place}: its shape is {shapes}")
    error = relative_error(trial.actual, trial.expected)
    if math.isnan(error):
        hint = "; the model may overflow float16" if trial.actual.dtype == np.float16 else ""
        raise CheckFailed(f"{place}: there are NaNs or infinities{hint}")
    if error > tolerance:
        raise CheckFailed(f"{place}: the relative error is {error:.2g}, over {tolerance:g}")
    return error


def relative_error(actual: np.ndarray, expected: np.ndarray) -> float:
    """The largest error of a row along the last axis, over the typical size of a row.

    Going by rows keeps one wrong token from hiding among many right ones. NaN if anything is not
    finite, except for infinities on which both agree, such as masked logits.
    """
    if expected.dtype.kind != "f" or not expected.size:
        return 0.0 if np.array_equal(actual, expected) else math.inf
    agreed = np.isinf(expected) & (actual == expected)
    actual, expected = (
        np.atleast_1d(np.where(agreed, 0, x).astype(float)) for x in (actual, expected)
    )
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return math.nan
    worst = np.square(actual - expected).mean(axis=-1).max()
    return math.sqrt(worst / max(np.square(expected).mean(), 1e-12))
