"""Judge a kernel's outputs for a case."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from onnxq.diagnosis import experts, oracle
from onnxq.diagnosis.attention import checking as attention
from onnxq.diagnosis.attention.case import AttentionCase
from onnxq.diagnosis.case import Case, Inputs, is_typed
from onnxq.diagnosis.elements import ROUNDOFF
from onnxq.diagnosis.tolerance import SMALLEST_FLOAT16, SUMMING_ERROR, Comparison
from onnxq.errors import CheckFailed
from onnxq.quant import Packing

Judge = Callable[[Case, Inputs], list[np.ndarray]]
_STEEPEST_GATE = 1.13  # the greatest slope of any activation function


def torch_outputs(case: Case, inputs: Inputs) -> list[np.ndarray]:
    """What `onnxq.reference` gives for a case."""
    import torch

    from onnxq import reference

    def tensor(name: str, values: np.ndarray) -> torch.Tensor:
        return torch.tensor(
            values, dtype=getattr(torch, case.dtype) if is_typed(name, values) else None
        )

    given = [None if values is None else tensor(name, values) for name, values in inputs.items()]
    return [output.float().numpy() for output in reference.run(case.op, given, case.attributes)]


def verify(
    case: Case,
    actual: Sequence[np.ndarray],
    *,
    device: str = "cpu",
    judge: Judge = oracle.outputs,
    in_place: bool = False,
) -> None:
    """Raise CheckFailed unless `actual` is right. `in_place` says that a past was its present."""
    if [output.shape for output in actual] != case.output_shapes():
        raise CheckFailed(f"{case.name}: the outputs have shapes {[y.shape for y in actual]}")
    inputs = case.inputs()
    with np.errstate(invalid="ignore", over="ignore"):
        if isinstance(case, AttentionCase):
            # The reference refuses a position out of range, as the CPU does.
            outputs = (oracle.outputs if "bad_index" in case.traits else judge)(case, inputs)
            comparisons = attention.comparisons(case, inputs, actual, outputs, device, in_place)
        else:
            comparisons = [_comparison(case, inputs, actual, device, judge)]
        for comparison in comparisons:
            if fault := comparison.fault():
                raise CheckFailed(f"{case.name}: {fault}")


def _comparison(
    case: Case, inputs: dict[str, Any], actual: Sequence[np.ndarray], device: str, judge: Judge
) -> Comparison:
    """Only products are allowed any error."""
    if case.op.endswith("MatMul"):
        if device == "cuda":
            case = replace(case, attributes=case.attributes | {"compute": "float"})
        if isinstance(case, experts.ExpertCase):
            return _expert_comparison(case, inputs, actual[0], device, judge)
        got, expected = np.concatenate(actual, -1), np.concatenate(judge(case, inputs), -1)
        allowed = _product_tolerance(case, inputs, device)
        allowed += 2 * ROUNDOFF[case.dtype] * np.abs(expected)
        return Comparison("values", got, expected, allowed)
    if case.op == "QuantGather":
        indices, n = inputs["indices"], case.attributes["N"]
        valid = (indices >= -n) & (indices < n)
        rows = judge(case, inputs | {"indices": np.where(valid, indices, 0)})[0]
        return Comparison("values", actual[0], np.where(valid[..., None], rows, np.nan))
    got, expected = actual[0], judge(case, inputs)[0]
    if "X" in inputs:
        missing = np.isnan(inputs["X"])
        unspecified = oracle.per_group(np.logical_or, missing, case.attributes) & ~missing
        got = np.where(unspecified, expected, got)
    return Comparison("values", got, expected)


def _expert_comparison(
    case: experts.ExpertCase, inputs: dict[str, Any], got: np.ndarray, device: str, judge: Judge
) -> Comparison:
    # The reference refuses an expert out of range, as the CPU does.
    [wanted] = (oracle.outputs if "bad_index" in case.traits else judge)(case, inputs)
    tolerance = partial(_product_tolerance, device=device)
    return experts.comparison(
        case, inputs, got, wanted, lambda *one: oracle.outputs(*one)[0], tolerance
    )


def _product_tolerance(case: Case, inputs: dict[str, Any], device: str) -> np.ndarray:
    """A bound for each output by itself, so that a row of outliers cannot hide another's fault."""
    multiplied, doubt = oracle.prologue(case, inputs)
    a, block_size = multiplied.astype(np.float64), case.attributes["block_size"]
    scales = np.abs(inputs["scales"].astype(np.float64)).repeat(block_size, axis=1)
    weight = scales[:, : a.shape[-1]].T * Packing(case.bits).middle
    exact = oracle.linear(case, inputs)
    size = np.sqrt(a**2 @ weight**2) + np.abs(exact)
    size += sum(np.abs(inputs[name]) for name in ("bias", "residual") if inputs[name] is not None)
    error = size * SUMMING_ERROR + 4 * np.sqrt(doubt**2 @ weight**2)
    if device == "cuda":
        error += size * 4 * ROUNDOFF["float16"]  # tensor cores may be given 11 bits of A and W
    if case.attributes["compute"] == "int8":
        # A kernel may multiply by the step's reciprocal, which sends a tie either way.
        groups = {"scope": "group", "group_size": block_size}
        step = oracle.per_group(np.maximum, np.abs(a), groups) / 127
        near = 1e-4 + 2 * oracle.per_group(np.maximum, doubt, groups) / step
        error += (step * (np.abs(a / step % 1 - 0.5) < near)) @ (2 * weight)
    if "gate" in case.attributes:
        gate, up = np.abs(exact[..., 0::2]), np.abs(exact[..., 1::2])
        of_gate, of_up = error[..., 0::2], error[..., 1::2]
        error = _STEEPEST_GATE * of_gate * (up + of_up) + gate * of_up
    if "activation" in case.attributes:
        error *= _STEEPEST_GATE
    if case.attributes.get("normed"):
        error = np.concatenate([error, 4 * doubt], -1)
    return error + (SMALLEST_FLOAT16 if case.dtype == "float16" else 0)
