"""Running the written file against torch."""

import math
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch

from onnxq.errors import CheckFailed, InputError, require
from onnxq.exporting.lengths import Case
from onnxq.exporting.rope import forgetting_lengths
from onnxq.exporting.state import RECURRENT
from onnxq.exporting.subject import Subject, Trial, resized, run_both
from onnxq.running.runtime import library_path, ort_errors

# Limits on the relative error. In float16, rounding alone takes a 30-layer model to about 0.02.
_TOLERANCES = {"float32": 1e-3, "float16": 0.1}
# A real decoder can magnify rounding a thousandfold at a rare token: at one of SmolVLM's, torch is
# itself 0.0006 from its float64 result. So one row among many may have this error.
_LONE_ROW_TOLERANCE, _MANY_ROWS = 0.01, 10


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


class FrozenBranch(CheckFailed):
    """The graph is right at the traced shapes, but not at those of `case`."""

    def __init__(self, case: Case, detail: str) -> None:
        super().__init__(detail)
        self.case = case


def check(
    path: Path,
    subject: Subject,
    dtype: str,
    frozen: Sequence[Case],
    kept: Iterable[Case],
    *,
    library: bool = False,
) -> list[dict[str, Any]]:
    """The worst error of each case. One that rounding cannot explain raises CheckFailed.

    `frozen` and `kept` are cases on both sides of the model's branches on a length.
    """
    errors: dict[str, float] = {}

    def run(trials: Iterable[Trial]) -> None:
        with _running():
            for trial in trials:
                error = _judge(trial, _TOLERANCES[dtype])
                errors[trial.case] = max(errors.get(trial.case, 0.0), error)

    with _running():
        session = stock_session(path, library)
    with forgetting_lengths(subject.module):
        # First at the traced shapes, so that a fault of another kind is not blamed on a branch.
        run(run_both(session, subject, "the example", subject.inputs))
        for case in frozen:
            try:
                run(_trials_at(session, subject, case))
            except CheckFailed as failure:
                raise FrozenBranch(case, str(failure)) from failure
        run(subject.trials(session))
        for case in kept:
            run(_trials_at(session, subject, case))
    return [{"case": case, "error": error} for case, error in errors.items()]


@contextmanager
def _running() -> Iterator[None]:
    try:
        with ort_errors("the exported model does not run"):
            yield
    except InputError as error:  # the fault is the export's, and not the user's
        raise CheckFailed(str(error)) from error


def _trials_at(session: Any, subject: Subject, case: Case) -> Iterator[Trial]:
    """On varied values, since an example of ones may give the same result in either branch."""
    repeated = resized(subject.inputs, case.shapes)
    if (positions := repeated.get("position_ids")) is not None:
        length = repeated.get("attention_mask", positions).shape[-1]
        end = length if case.last_position is None else case.last_position + 1
        positions[...] = torch.arange(end - positions.shape[-1], end)
    varied = {name: _varied(name, tensor) for name, tensor in repeated.items()}
    trials = list(run_both(session, subject, case.name, varied))
    is_valid = trials and not any(np.isnan(trial.expected).any() for trial in trials)
    yield from trials if is_valid else run_both(session, subject, case.name, repeated)


def _varied(name: str, tensor: torch.Tensor) -> torch.Tensor:
    """Other values within the example's range."""
    if "mask" in name or name == "position_ids" or tensor.dtype == torch.bool or not tensor.ndim:
        return tensor
    if RECURRENT in name:  # it stays zero, as transformers' Mamba starts a long step from zeros
        return tensor
    generator = torch.Generator().manual_seed(tensor.numel())
    if tensor.is_floating_point():
        factors = 0.5 + torch.rand(tensor.shape, generator=generator) / 2
        return (tensor * factors if tensor.any() else factors).to(tensor.dtype)
    highest = max(int(tensor.max()), 1)
    return torch.randint(highest + 1, tensor.shape, generator=generator).to(tensor.dtype)


def _judge(trial: Trial, tolerance: float) -> float:
    place = f"the export differs from torch in '{trial.output}' ({trial.case})"
    if trial.actual.shape != trial.expected.shape:
        shapes = f"{list(trial.actual.shape)}, not {list(trial.expected.shape)}"
        raise CheckFailed(f"{place}: its shape is {shapes}")
    errors = np.sort(row_errors(trial.actual, trial.expected), axis=None)
    error = float(errors[-1])
    if math.isnan(error):
        hint = "; the model may overflow float16" if trial.actual.dtype == np.float16 else ""
        raise CheckFailed(f"{place}: there are NaNs or infinities{hint}")
    is_lone = len(errors) >= _MANY_ROWS and errors[-2] <= tolerance
    if error > tolerance and not (is_lone and error <= _LONE_ROW_TOLERANCE):
        raise CheckFailed(f"{place}: the relative error is {error:.2g}, over {tolerance:g}")
    return error


def row_errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    """The error of each row along the last axis, over the typical size of a row.

    Going by rows keeps one wrong token from hiding among many right ones. NaN if anything is not
    finite, except for infinities on which both agree, such as masked logits.
    """
    if expected.dtype.kind != "f" or not expected.size:
        return np.array([0.0 if np.array_equal(actual, expected) else math.inf])
    agreed = np.isinf(expected) & (actual == expected)
    actual, expected = (
        np.atleast_1d(np.where(agreed, 0, x).astype(float)) for x in (actual, expected)
    )
    if not (np.isfinite(actual).all() and np.isfinite(expected).all()):
        return np.array([math.nan])
    squares = np.square(actual - expected).mean(axis=-1)
    return np.sqrt(squares / max(np.square(expected).mean(), 1e-12))
