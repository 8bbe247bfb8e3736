"""Join a vision-language model's embedding to its decoder, so that a step is one run from ids.

The result is an ordinary causal model with two more inputs: where IS_IMAGE is true, a token's
embedding is taken from FEATURES. A run without images gives both a size of 1, which broadcasts.
"""

import numpy as np
import onnx
from onnx import compose, helper

from onnxq.errors import InputError, some
from onnxq.graph import Model, ops
from onnxq.graph.functions import inline
from onnxq.graph.opset import raise_opset
from onnxq.model.interface import EMBEDDINGS, IDS
from onnxq.model.ports import Port, ports_of
from onnxq.model.token_inputs import FEATURES, IS_IMAGE

_PREFIX = "onnxq.embedding/"
_WHERE_OPSET = 9


def join_embedding(embedding: Model, decoder: Model) -> Model:
    """A new model, whose weights stay in the files of both."""
    ids, made, wanted = _ports(embedding, decoder)
    opset = max(embedding.opset, decoder.opset, _WHERE_OPSET)
    embedding, decoder = (
        model if model.opset == opset else raise_opset(model, opset)
        for model in (embedding, decoder)
    )
    # An exporter may give two functions one name. Ours are not called, as the library is there.
    foreign = {key for key in embedding.functions if key[0] != ops.DOMAIN}
    first = inline(embedding.proto, foreign) if foreign else embedding.proto
    lookup = compose.add_prefix_graph(first.graph, _PREFIX)

    proto = onnx.ModelProto()
    proto.CopyFrom(decoder.proto)
    proto.ir_version = max(proto.ir_version, first.ir_version)
    domains = {entry.domain for entry in proto.opset_import} | {"", "ai.onnx"}
    proto.opset_import.extend(e for e in first.opset_import if e.domain not in domains)
    functions = (
        f for f in first.functions if (f.domain, f.name, f.overload) not in decoder.functions
    )
    proto.functions.extend(functions)

    graph, element = proto.graph, helper.np_dtype_to_tensor_dtype(wanted.dtype)
    nodes, embedded = [*lookup.node], _PREFIX + made.name
    for node in nodes:
        node.input[:] = [IDS if name == _PREFIX + ids.name else name for name in node.input]
    if made.dtype != wanted.dtype:
        nodes.append(helper.make_node("Cast", [embedded], [embedded + ".cast"], to=element))
        embedded += ".cast"
    nodes.append(helper.make_node("Where", [IS_IMAGE, FEATURES, embedded], [EMBEDDINGS]))
    nodes += decoder.proto.graph.node
    graph.ClearField("node")
    graph.node.extend(nodes)
    graph.initializer.extend(lookup.initializer)

    declared = next(value for value in graph.input if value.name == EMBEDDINGS)
    if EMBEDDINGS not in {value.name for value in graph.value_info}:
        graph.value_info.append(declared)
    graph.input.remove(declared)
    hidden = wanted.size(2) or made.size(2)
    graph.input.insert(0, _declaration(IDS, ids.dtype, wanted.shape[:2]))
    graph.input.append(_declaration(FEATURES, wanted.dtype, (None, None, hidden)))
    graph.input.append(_declaration(IS_IMAGE, np.dtype(bool), (None, None, 1)))
    return Model(proto, decoder.path, [*embedding.files, *decoder.files])


def _ports(embedding: Model, decoder: Model) -> tuple[Port, Port, Port]:
    """The embedding's input and output, and the decoder's input that takes that."""
    inputs, outputs = ports_of(embedding.proto.graph)
    if len(inputs) != 1:
        names = some(list(inputs))
        raise InputError(f"the embedding graph must read token ids alone; its inputs are {names}")
    (ids,) = inputs.values()
    made = outputs.get(EMBEDDINGS) or next(iter(outputs.values()))
    wanted = ports_of(decoder.proto.graph)[0].get(EMBEDDINGS)
    if wanted is None or len(wanted.shape) != 3:
        raise InputError(f"the decoder has no input {EMBEDDINGS} of [batch, sequence, hidden]")
    if made.size(2) and wanted.size(2) and made.size(2) != wanted.size(2):
        raise InputError(
            f"the embeddings are {made.size(2)} wide, and the decoder takes {wanted.size(2)}"
        )
    return ids, made, wanted


def _declaration(name: str, dtype: np.dtype, shape: tuple) -> onnx.ValueInfoProto:
    return helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), shape)
