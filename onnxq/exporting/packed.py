"""Exporting a 4-bit checkpoint without ever holding its weights in float.

The model is loaded and traced with a placeholder for each quantized weight. The rewriter then
stores the checkpoint's own codes in its place, and torch, for the check, dequantizes each layer
only while it runs.
"""

import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any
from unittest.mock import patch

import onnx
import onnx_ir as ir
import torch
from torch.nn import functional
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.pytorch_utils import Conv1D

from onnxq.errors import InputError
from onnxq.exporting import experts, packed_experts
from onnxq.exporting import source as sources
from onnxq.exporting.checkpoints import SETTINGS_KEYS, Checkpoint, OrderedWeight
from onnxq.graph import load
from onnxq.model.shared_data import SharedStore, save_graphs
from onnxq.rewriter import rewrite_ready
from onnxq.rewriter.plan import ReadyWeight
from onnxq.rewriter.targets import TARGETS

# Of activations and the cache, which `recognise` has warned of.
_UNUSED_SCALES = ("input_scale", "output_scale", "k_scale", "v_scale", "q_scale")


@dataclass(frozen=True)
class PackedModel:
    model: torch.nn.Module
    format: str
    unused: list[str]  # the stored tensors that the model has no place for
    weights: dict[str, ReadyWeight]  # by the name of the initializer that stands for each
    target: str
    compute: str

    @property
    def facts(self) -> dict[str, Any]:
        counted = {"format": self.format, "weights": len(self.weights)}
        return counted | {"target": self.target, "compute": self.compute}

    @property
    def needs_library(self) -> bool:
        """Whether stock ONNX Runtime would need many times the file's size in memory to load it."""
        return any(ready.bits != 4 for ready in self.weights.values())


def load_packed(
    cls: Any,
    source: str,
    config: Any,
    dtype: torch.dtype,
    checkpoint: Checkpoint,
    target: str,
    compute: str,
) -> PackedModel:
    for key in SETTINGS_KEYS:  # or transformers asks for the writer's package
        vars(config).pop(key, None)
        vars(config.get_text_config()).pop(key, None)
    with torch.device("meta"):
        skeleton = cls._from_config(config)

    tensors, weights, biases = dict(checkpoint.floats), {}, {}
    transforms = get_model_conversion_mapping(skeleton)
    find = sources.module_finder(skeleton)
    expert_layers = {}
    for layer in checkpoint.layers:
        if place := packed_experts.find_place(skeleton, layer, transforms):
            expert_layers[place] = layer
            count, rows, columns = skeleton.get_parameter(place.parameter).shape
            tensors[place.parameter] = _placeholder(rows, columns, dtype).expand(count, -1, -1)
            if (bias := tensors.pop(f"{layer}.bias", None)) is not None and bias.any():
                raise InputError(f"unsupported architecture: {layer} is an expert with a bias")
            continue
        name, module = _checked_linear(skeleton, layer, find(layer))
        rows, columns = module.weight.shape
        if packed_experts.is_router(skeleton, name):
            tensors[f"{layer}.weight"] = _in_float(checkpoint.read(layer, rows, columns), dtype)
            continue
        n, k = (columns, rows) if isinstance(module, Conv1D) else (rows, columns)
        weights[f"{name}.weight"] = _ready(partial(checkpoint.read, layer, n, k))
        tensors[f"{layer}.weight"] = _placeholder(rows, columns, dtype)
        # AutoGPTQ stores a bias even where the architecture has none.
        if module.bias is None and (bias := tensors.pop(f"{layer}.bias", None)) is not None:
            biases[name] = bias
    hollow = [*weights, *{place.parameter for place in expert_layers}, *checkpoint.stacks]
    for stack in checkpoint.stacks:
        (count, *shape), (n, k) = packed_experts.stack_sizes(skeleton, stack)
        tensors[stack] = _placeholder(shape[0], shape[1], dtype).expand(count, -1, -1)
        for expert in range(count):
            read = partial(checkpoint.read_expert, stack, expert, n, k)
            weights[experts.matrix_name(stack, expert)] = _ready(read)
    for name, joined in packed_experts.matrices(skeleton, checkpoint, expert_layers):
        weights[name] = _ready(joined)
    checkpoint.warn_if_off_centre()

    model, unused = sources.load_model(cls, source, config, dtype, tensors)
    for name, bias in biases.items():
        if bias.any():
            model.get_submodule(name).bias = torch.nn.Parameter(bias.to(dtype))
    _check_loaded(model, hollow, unused)
    return PackedModel(model, checkpoint.format.name, unused, weights, target, compute)


def _checked_linear(skeleton: Any, layer: str, found: tuple[str, Any] | None) -> tuple[str, Any]:
    if found is not None:
        name, module = found
        if isinstance(module, torch.nn.Linear | Conv1D) or packed_experts.is_router(skeleton, name):
            return name, module
    raise InputError(
        f"unsupported architecture: the checkpoint quantizes {layer}, "
        f"which is not a linear layer of {type(skeleton).__name__}"
    )


def _ready(read: Callable[[], OrderedWeight]) -> ReadyWeight:
    stored = read()  # read once now, so that a broken weight is refused before the long trace
    weight = stored.weight
    layout = weight.bits, weight.block_size, weight.symmetric
    return ReadyWeight(*layout, lambda: read().weight, stored.order)


def _in_float(stored: OrderedWeight, dtype: torch.dtype) -> torch.Tensor:
    values = torch.from_numpy(stored.weight.dequantize()).to(dtype)
    return values if stored.order is None else values[:, stored.order.argsort()]


def _placeholder(rows: int, columns: int, dtype: torch.dtype) -> torch.Tensor:
    """A matrix in the memory of one column. Its rows differ, so that a trial run is not trivial."""
    return (torch.linspace(-1, 1, rows) / columns).to(dtype)[:, None].expand(rows, columns)


def _check_loaded(model: Any, hollow: list[str], unused: list[str]) -> None:
    """torch and the export would both go without these, so the check could not notice."""
    for name in unused:
        if "scale" in name.rpartition(".")[2] and not name.endswith(_UNUSED_SCALES):
            raise InputError(f"unsupported architecture: the model has no place for {name}")
    owners: dict[int, list[str]] = {}
    for name, parameter in model.named_parameters(remove_duplicate=False):
        owners.setdefault(id(parameter), []).append(name)
    for name in hollow:
        parameter = model.get_parameter(name)
        if len(owners[id(parameter)]) > 1 or 0 not in parameter.stride():
            raise InputError(
                f"unsupported architecture: {name} is quantized, but tied or converted"
            )


def save_packed(graph: ir.Model, path: Path, store: SharedStore, packed: PackedModel) -> None:
    # A layer that the outputs do not depend on is not in the graph.
    values = graph.graph.initializers
    weights = {name: ready for name, ready in packed.weights.items() if name in values}
    # A ready weight is taken even if it is not selected, so one expert may stand for its stack.
    named = [name for name in weights if not experts.is_later_expert(name)]
    sites = [f"node:{node.name}" for name in named for node in values[name].consumers()]
    with tempfile.TemporaryDirectory(dir=path.parent) as scratch:
        hollow, filled = Path(scratch, "hollow.onnx"), Path(scratch, "filled.onnx")
        _save_hollow(graph, hollow, weights)
        options = {"compute": packed.compute} if TARGETS[packed.target].HAS_MATMUL else {}
        rewrite_ready(hollow, filled, weights, target=packed.target, sites=sites, **options)
        store.graphs[path.name] = load(filled).proto
        store.adopt(store.graphs[path.name])
    save_graphs(store, path.parent)


def _save_hollow(graph: ir.Model, path: Path, weights: dict[str, ReadyWeight]) -> None:
    """The placeholders point into a sparse file, which takes no space and is never read."""
    values, end = graph.graph.initializers, 0
    for name in weights:
        tensor = values[name].const_value
        assert tensor is not None
        shape = ir.Shape(tensor.shape.numpy())
        values[name].const_value = ir.ExternalTensor(
            "hole", end, tensor.nbytes, tensor.dtype, shape=shape, name=name
        )
        end += tensor.nbytes
    with open(path.with_name("hole"), "wb") as hole:
        hole.truncate(end)

    # Small constants stay in the graph, where shape inference reads them.
    floats = {
        value: value.const_value
        for name, value in values.items()
        if name not in weights and value.const_value is not None and value.const_value.size > 1024
    }
    stored = ir.external_data.convert_tensors_to_external([*floats.values()], path.parent, "floats")
    for value, external in zip(floats, stored, strict=True):
        value.const_value = external
    ir.save(graph, path)


@contextmanager
def with_float_compute(path: Path, compute: str) -> Iterator[Path]:
    """The model at `path` without int8 activations, whose noise would hide a small mistake."""
    if compute == "float":
        yield path
        return
    model = onnx.load(path, load_external_data=False)
    for node in (node for body in (model.graph, *model.functions) for node in body.node):
        for attribute in node.attribute:
            if attribute.name == "accuracy_level":
                attribute.i = 0
            elif attribute.name == "compute":
                attribute.s = b"float"
    twin = path.with_name("float.onnx")
    twin.write_bytes(model.SerializeToString())
    yield twin
    twin.unlink()


def _linear(ready: ReadyWeight, bias: torch.Tensor | None, x: torch.Tensor) -> torch.Tensor:
    weight = torch.from_numpy(ready.load().dequantize()).to(x.dtype)
    return functional.linear(x if ready.order is None else x[..., ready.order], weight, bias)


@contextmanager
def dequantizing(packed: PackedModel) -> Iterator[None]:
    """Make the torch model compute with the checkpoint's weights."""

    def by_expert(module: str, expert: int, projection: str, x: torch.Tensor) -> torch.Tensor:
        name = f"{module}.{projection}"
        owner: Any = packed.model.get_submodule(module)
        bias = getattr(owner, f"{projection}_bias")[expert] if owner.has_bias else None
        if ready := packed.weights.get(experts.matrix_name(name, expert)):
            return _linear(ready, bias, x)
        matrix = getattr(owner, projection)[expert]
        return functional.linear(x, matrix.T if owner.is_transposed else matrix, bias)

    with ExitStack() as undo:
        for name, module in packed.model.named_modules():
            own = [f"{name}.{part}" for part, _ in module.named_parameters(recurse=False)]
            if ready := packed.weights.get(f"{name}.weight"):
                forward = partial(_linear, ready, module.bias)
            elif any(experts.matrix_name(each, 0) in packed.weights for each in own):
                forward = partial(packed_experts.one_at_a_time, module, partial(by_expert, name))
            else:
                continue
            undo.enter_context(patch.object(module, "forward", forward))
        yield
