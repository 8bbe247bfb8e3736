"""From a torch module to a tidy ONNX graph. No step copies a large weight."""

import ast
from collections import Counter
from collections.abc import Collection
from typing import Any

import numpy as np
import onnx_ir as ir
import onnxscript.optimizer
import torch
from onnx_ir.passes import common as passes

from onnxq import __version__
from onnxq.errors import InputError
from onnxq.exporting import experts, recurrences
from onnxq.exporting.attention import simplify_attention
from onnxq.exporting.placeholders import expand_placeholders
from onnxq.exporting.quiet import first_line, no_output, root_cause
from onnxq.exporting.subject import Shapes, Subject

_ROOT = "root"


class _Flat(torch.nn.Module):
    """The subject as a function from a list of tensors to a tuple of tensors."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.add_module(_ROOT, subject.module)
        self._call = subject.call

    def forward(self, inputs: list[torch.Tensor]) -> tuple[torch.Tensor, ...]:
        return tuple(self._call(inputs))


def trace(subject: Subject, hollow: Collection[str] = ()) -> tuple[ir.Model, Any]:
    """The ONNX model, and torch's ExportedProgram that it was translated from.

    `hollow` names weights whose values mean nothing, so that nothing may fold them.
    """
    program = _translate(subject)
    model = program.model
    graph = model.graph
    passes.InlinePass()(model)
    for value in list(graph.initializers.values()):
        value.name = str(value.name).removeprefix(f"{_ROOT}.")
    _name_nodes(graph)
    _transpose_weights(graph, _embedding_tables(subject.module))

    def should_fold(node: ir.Node) -> bool | None:
        # A Transpose that is left reads a tied weight, which must stay one tensor.
        names = {value.name for value in node.inputs if value and value.is_initializer()}
        tied = node.op_type == "Transpose" and any(str(name).endswith("weight") for name in names)
        return False if tied or not names.isdisjoint(hollow) else None

    onnxscript.optimizer.optimize_ir(model, should_fold=should_fold)
    expand_placeholders(graph, experts.EXPANSIONS | recurrences.EXPANSIONS)
    simplify_attention(graph)
    passes.RemoveUnusedNodesPass()(model)
    passes.CommonSubexpressionEliminationPass()(model)
    passes.NameFixPass()(model)
    _name_axes(graph, subject.axes)
    _clear_metadata(model)
    model.metadata_props.update(subject.metadata)
    model.producer_name, model.producer_version = "onnxq", __version__
    return model, program.exported_program


def capture_program(subject: Subject, shapes: Shapes) -> Any:
    """torch's program at other shapes, without its translation; None if the model refuses them."""
    try:
        inputs = [torch.empty(shapes[name], dtype=t.dtype) for name, t in subject.inputs.items()]
        axes = _free_axes(subject, torch.export.Dim.AUTO)
        # As torch.onnx.export does, or each axis would get a guard against the size 1.
        oblivious = torch.fx.experimental._config.patch(backed_size_oblivious=True)
        with subject.stand_ins(), no_output(), oblivious:
            return torch.export.export(
                _Flat(subject).eval(),
                (inputs,),
                dynamic_shapes=axes,
                prefer_deferred_runtime_asserts_over_guards=True,
            )
    except Exception:  # the model's own code
        return None


def weights_read(subject: Subject, program: Any) -> set[int]:
    """The `id` of each parameter that the program's outputs depend on."""
    *nodes, output = program.graph.nodes
    needed = set(output.all_input_nodes)
    for node in reversed(nodes):
        if node in needed:
            needed.update(node.all_input_nodes)
    names = program.graph_signature.inputs_to_parameters
    used = (names[node.name] for node in needed if node.name in names)
    return {id(subject.module.get_parameter(name.removeprefix(f"{_ROOT}."))) for name in used}


def _free_axes(subject: Subject, free: Any) -> tuple[list[dict[int, Any]]]:
    return ([dict.fromkeys(subject.axes.get(name, ()), free) for name in subject.inputs],)


def _translate(subject: Subject) -> Any:
    free = torch.export.Dim.DYNAMIC if subject.axes_required else torch.export.Dim.AUTO
    try:
        with subject.stand_ins(), no_output():
            program = torch.onnx.export(
                _Flat(subject).eval(),
                (list(subject.inputs.values()),),
                input_names=list(subject.inputs),
                output_names=subject.outputs,
                dynamic_shapes=_free_axes(subject, free),
                opset_version=subject.opset,
                dynamo=True,
                optimize=False,
                verbose=False,
            )
    except Exception as error:  # from the exporter, or from the module's own code
        name, reason = type(subject.module).__name__, first_line(root_cause(error))
        raise InputError(
            f"unsupported architecture: torch cannot trace {name}: {reason}"
        ) from error
    return program


def _name_nodes(graph: ir.Graph) -> None:
    """Name each node after its module, as in /model/layers/0/mlp/up_proj/MatMul."""
    counts: Counter[str] = Counter()
    for node in graph:
        scopes = ast.literal_eval(node.metadata_props.get("pkg.torch.onnx.name_scopes", "[]"))
        module = scopes[-2].split(".")[1:] if len(scopes) > 1 else []
        name = "/".join(["", *module, node.op_type])
        node.name = f"{name}_{counts[name]}" if counts[name] else name
        counts[name] += 1


def _embedding_tables(model: torch.nn.Module) -> set[str]:
    """Every name that an embedding's weight goes by, such as that of a head tied to it."""
    tables = {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    weights = model.named_parameters(remove_duplicate=False)
    return {name for name, weight in weights if id(weight) in tables}


def _transpose_weights(graph: ir.Graph, tables: Collection[str]) -> None:
    """Store a linear layer's weight as MatMul reads it, under its own name, computed when saved.

    The `tables` stay as they are, so that a tied head shares its bytes with another graph's table.
    """
    for weight in graph.initializers.values():
        readers, tensor = weight.consumers(), weight.const_value
        if tensor is None or len(tensor.shape) != 2 or weight.is_graph_output():
            continue
        if weight.name in tables or not readers or not all(map(_transposes_matrix, readers)):
            continue
        weight.shape = ir.Shape(tensor.shape.numpy()[::-1])
        weight.const_value = _lazily_transposed(tensor, weight.shape)
        for node in readers:
            node.outputs[0].replace_all_uses_with(weight)
            graph.remove(node, safe=True)


def _transposes_matrix(node: ir.Node) -> bool:
    return (
        node.op_type == "Transpose"
        and list(node.attributes.get_ints("perm", [1, 0])) == [1, 0]
        and not node.outputs[0].is_graph_output()
    )


def _lazily_transposed(tensor: ir.TensorProtocol, shape: ir.Shape) -> ir.LazyTensor:
    def transposed() -> ir.Tensor:
        return ir.Tensor(np.ascontiguousarray(tensor.numpy().T))

    return ir.LazyTensor(transposed, tensor.dtype, shape, name=tensor.name)


def _name_axes(graph: ir.Graph, axes: dict[str, dict[int, str]]) -> None:
    """Replace torch's symbols (s17, s17 + s3) by the subject's names for them."""
    names: dict[str, str] = {}
    for port in (*graph.inputs, *graph.outputs):
        for axis, name in axes.get(str(port.name), {}).items():
            if port.shape and isinstance(size := port.shape[axis], ir.SymbolicDim):
                names.setdefault(str(size), name)
    values = [output for node in graph.all_nodes() for output in node.outputs]
    for value in (*graph.inputs, *values):
        if value.shape:
            value.shape = ir.Shape([names.get(str(size), size) for size in value.shape])


def _clear_metadata(model: ir.Model) -> None:
    """The exporter records stack traces, with the paths of the machine that ran it."""
    graphs = list(model.graphs())
    nodes = list(model.graph.all_nodes())
    values = [value for graph in graphs for value in (*graph.inputs, *graph.initializers.values())]
    values += [output for node in nodes for output in node.outputs]
    parts: list[Any] = [model, *graphs, *nodes, *values]
    for part in parts:
        part.metadata_props.clear()
        part.doc_string = None
