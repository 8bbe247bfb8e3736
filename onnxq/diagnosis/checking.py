"""Judge a kernel's outputs for a case."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from onnxq.diagnosis import oracle
from onnxq.diagnosis.cases import TYPED_INPUTS, Case, Inputs
from onnxq.diagnosis.elements import ROUNDOFF
from onnxq.errors import CheckFailed

Judge = Callable[[Case, Inputs], list[np.ndarray]]

# Of a dot product's natural size. It allows any order of summing in float32, and no more.
_SUMMING_ERROR = 1e-5
_SMALLEST_FLOAT16 = 2.0**-24


def torch_outputs(case: Case, inputs: Inputs) -> list[np.ndarray]:
    """What `onnxq.reference` gives for a case."""
    import torch

    from onnxq import reference

    def tensor(name: str, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(
            values, dtype=getattr(torch, case.dtype) if name in TYPED_INPUTS else None
        )

    given = [None if values is None else tensor(name, values) for name, values in inputs.items()]
    return [output.float().numpy() for output in reference.run(case.op, given, case.attributes)]


def verify(
    case: Case, actual: Sequence[np.ndarray], *, device: str = "cpu", judge: Judge = oracle.outputs
) -> None:
    """Raise CheckFailed unless `actual` is right. Only products are allowed any error."""
    inputs: dict[str, Any] = case.inputs()
    if [output.shape for output in actual] != case.output_shapes():
        raise CheckFailed(f"{case.name}: the outputs have shapes {[y.shape for y in actual]}")
    allowed: Any = 0.0
    unspecified: Any = False
    if case.op.endswith("MatMul"):
        if device == "cuda":
            case = replace(case, attributes=case.attributes | {"compute": "float"})
        got, expected = np.concatenate(actual, -1), np.concatenate(judge(case, inputs), -1)
        with np.errstate(invalid="ignore"):
            allowed = _product_tolerance(case, inputs, device)
        allowed += 2 * ROUNDOFF[case.dtype] * np.abs(expected)
    elif case.op == "QuantGather":
        indices, n = inputs["indices"], case.attributes["N"]
        valid = (indices >= -n) & (indices < n)
        rows = judge(case, inputs | {"indices": np.where(valid, indices, 0)})[0]
        got, expected = actual[0], np.where(valid[..., None], rows, np.nan)
    else:
        got, expected = actual[0], judge(case, inputs)[0]
        if "X" in inputs:
            missing = np.isnan(inputs["X"])
            unspecified = oracle.per_group(np.logical_or, missing, case.attributes) & ~missing
    with np.errstate(invalid="ignore"):
        close = np.abs(got - expected) <= allowed
    right = unspecified | np.where(np.isfinite(expected), close, ~np.isfinite(got))
    if not right.all():
        first = tuple(int(i) for i in np.argwhere(~right)[0])
        raise CheckFailed(
            f"{case.name}: {(~right).sum()} of {right.size} values are wrong; "
            f"at {list(first)} it gave {got[first]:.8g}, not {expected[first]:.8g}"
        )


def _product_tolerance(case: Case, inputs: dict[str, Any], device: str) -> np.ndarray:
    """A bound for each output by itself, so that a row of outliers cannot hide another's fault."""
    a, block_size = inputs["A"].astype(np.float64), case.attributes["block_size"]
    scales = np.abs(inputs["scales"].astype(np.float64)).repeat(block_size, axis=1)
    weight = scales[:, : a.shape[-1]].T * 2 ** (case.bits - 1)
    exact = oracle.linear(case, inputs)
    size = np.sqrt(a**2 @ weight**2) + np.abs(exact)
    size += sum(np.abs(inputs[name]) for name in ("bias", "residual") if inputs[name] is not None)
    error = size * _SUMMING_ERROR
    if device == "cuda" and case.dtype == inputs["scales"].dtype.name == "float16":
        error += size * 2 * ROUNDOFF["float16"]  # tensor cores may be given W in float16
    if case.attributes["compute"] == "int8":
        # A kernel may multiply by the step's reciprocal, which sends a tie either way.
        groups = {"scope": "group", "group_size": block_size}
        step = oracle.per_group(np.maximum, np.abs(a), groups) / 127
        error += (step * (np.abs(a / step % 1 - 0.5) < 1e-4)) @ (2 * weight)
    if "gate" in case.attributes:
        gate, up = np.abs(exact[..., 0::2]), np.abs(exact[..., 1::2])
        steepest_gate = 1.13
        error = steepest_gate * error[..., 0::2] * (up + error[..., 1::2]) + gate * error[..., 1::2]
    return error + (_SMALLEST_FLOAT16 if case.dtype == "float16" else 0)
