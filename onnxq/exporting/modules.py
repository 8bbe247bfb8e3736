"""Any torch module, given example inputs."""

import copy
import dataclasses
import inspect
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch

from onnxq.errors import InputError, warn
from onnxq.exporting.quiet import first_line
from onnxq.exporting.subject import Subject, Tensors, Trial, resized, run_both

Axes = dict[str, dict[int, str]]


def in_dtype(module: torch.nn.Module, dtype: torch.dtype) -> torch.nn.Module:
    """The caller's module is never converted in place."""
    if all(p.dtype == dtype and p.is_cpu for p in module.parameters() if p.is_floating_point()):
        return module
    return copy.deepcopy(module).to("cpu", dtype)


def module_subject(
    module: torch.nn.Module, example: Any, dynamic_axes: Axes | None, dtype: torch.dtype
) -> Subject:
    positional, named = _named_arguments(module, example)
    inputs = {
        name: value.detach().to("cpu", dtype if value.is_floating_point() else None, copy=True)
        for name, value in _flatten(named)
    }
    if not inputs:
        raise InputError("example_inputs holds no tensor")

    def run(tensors: Tensors) -> Tensors:
        keywords = {name: _refill(value, name, tensors) for name, value in named.items()}
        arguments = [keywords.pop(name) for name in positional]
        return dict(_flatten(module(*arguments, **keywords)))

    def call(values: list[torch.Tensor]) -> list[torch.Tensor]:
        return list(run(dict(zip(inputs, values, strict=True))).values())

    try:  # on copies, since a module may write to its inputs
        outputs = [f"{name}_out" if name in inputs else name for name in run(resized(inputs, {}))]
    except Exception as error:  # the module's own code
        raise InputError(f"the module fails on example_inputs: {first_line(error)}") from error
    if not outputs:
        raise InputError("the module returns no tensor")

    def trials(session: Any) -> Iterator[Trial]:
        is_resized = False
        for case, tensors in _cases(inputs, session):
            for trial in run_both(session, subject, case, tensors):
                is_resized = True
                yield trial
        if not is_resized and dynamic_axes != {}:
            warn("the module fixes every axis, so it was checked at the example's shapes only")

    axes = _usual_axes(inputs) if dynamic_axes is None else _checked_axes(dynamic_axes, inputs)
    subject = Subject(module, inputs, outputs, call, trials, axes, dynamic_axes is not None)
    return subject


def _named_arguments(module: torch.nn.Module, example: Any) -> tuple[list[str], dict[str, Any]]:
    """The names of the positional arguments, and every argument by name."""
    if isinstance(example, Mapping):
        positional, named = [], dict(example)
    else:
        values = list(example) if isinstance(example, tuple | list) else [example]
        parameters = inspect.signature(module.forward).parameters.values()
        known = [p.name for p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        positional = [known[i] if i < len(known) else f"input_{i}" for i in range(len(values))]
        named = dict(zip(positional, values, strict=True))
    for name, value in named.items():
        if isinstance(value, np.ndarray):
            raise InputError(f"example input '{name}' must be a torch tensor, not a numpy array")
    return positional, named


def _flatten(value: Any, *path: object) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors in a nested value, named by their keys, or else `output`, `output.0`, ..."""
    if isinstance(value, torch.Tensor):
        yield ".".join(map(str, path)) or "output", value
    elif isinstance(value, Mapping):
        for key, item in value.items():
            yield from _flatten(item, *path, key)
    elif hasattr(value, "_asdict"):
        yield from _flatten(value._asdict(), *path)
    elif dataclasses.is_dataclass(value):
        yield from _flatten(vars(value), *path)
    elif isinstance(value, tuple | list):
        for index, item in enumerate(value):
            yield from _flatten(item, *(path or ["output"]), index)


def _refill(value: Any, name: str, tensors: Tensors) -> Any:
    """An argument like `value`, with the tensors that `_flatten` found in it replaced."""
    if isinstance(value, torch.Tensor):
        return tensors[name]
    if not any(_flatten(value)):
        return value
    if isinstance(value, tuple | list) and not hasattr(value, "_asdict"):
        return type(value)(_refill(item, f"{name}.{i}", tensors) for i, item in enumerate(value))
    if isinstance(value, Mapping):
        return {key: _refill(item, f"{name}.{key}", tensors) for key, item in value.items()}
    fields = value._asdict() if hasattr(value, "_asdict") else vars(value)
    return type(value)(**_refill(fields, name, tensors))


def _usual_axes(inputs: Tensors) -> Axes:
    """Axis 0 is the batch; axis 1 is the sequence of token ids, a mask or [batch, ·, features]."""
    axes: Axes = {}
    for name, value in inputs.items():
        sequence = value.ndim == 3 or (value.ndim == 2 and not value.is_floating_point())
        sequence |= value.ndim == 2 and "mask" in name
        axes[name] = dict(enumerate(("batch", "sequence")[: min(value.ndim, 1) + sequence]))
    # Axes of different sizes are not the same axis.
    sizes: dict[str, int] = {}
    for name, labels in axes.items():
        for axis, label in labels.items():
            if sizes.setdefault(label, inputs[name].shape[axis]) != inputs[name].shape[axis]:
                labels[axis] = f"{name}_{label}"
    return axes


def _checked_axes(axes: Axes, inputs: Tensors) -> Axes:
    for name, labels in axes.items():
        if name not in inputs:
            raise InputError(f"dynamic_axes names '{name}'; the inputs are {', '.join(inputs)}")
        if not isinstance(labels, Mapping) or not set(labels) <= set(range(inputs[name].ndim)):
            raise InputError(f"dynamic_axes['{name}'] must map axes of that input to names")
    return axes


def _cases(inputs: Tensors, session: Any) -> Iterator[tuple[str, Tensors]]:
    """The example with each free axis made shorter and longer."""
    places: dict[str, list[tuple[str, int]]] = {}
    for port in session.get_inputs():
        for axis, size in enumerate(port.shape):
            if isinstance(size, str):
                places.setdefault(size, []).append((port.name, axis))
    for label, uses in places.items():
        traced = inputs[uses[0][0]].shape[uses[0][1]]
        for size in sorted({1, max(traced - 1, 1), traced + 1, 2 * traced} - {traced}):
            shapes = {name: list(tensor.shape) for name, tensor in inputs.items()}
            for name, axis in uses:
                shapes[name][axis] = size
            yield f"{label} = {size}", resized(inputs, {n: tuple(s) for n, s in shapes.items()})
