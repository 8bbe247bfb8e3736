"""A kernel case as an ONNX model, and its check in a session."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from onnxq.diagnosis.case import Case, Inputs, is_typed
from onnxq.diagnosis.checking import verify
from onnxq.diagnosis.elements import ONNX_TYPES, encode
from onnxq.errors import CheckFailed
from onnxq.running import runtime

# The other inputs are initializers.
_FED = {"A", "X", "indices", "residual", "logits", "query", "key", "value"}
_FED |= {"past_key", "past_value", "mask", "positions", "last", "total", "chosen", "weights"}


def node_model(
    op: str, dtype: str, inputs: Inputs, attributes: dict[str, Any], outputs: Sequence[str]
) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    """One node, and its feeds. Casts make the model's edges float32, as numpy has no bfloat16."""
    element = ONNX_TYPES[dtype]
    before, initializers, ports, feeds = [], [], [], {}
    for name, values in inputs.items():
        if values is None:
            continue
        typed = is_typed(name, values)
        if name in _FED:
            fed = f"{name}.fed" if typed else name
            feeds[fed] = values
            kind = helper.np_dtype_to_tensor_dtype(values.dtype)
            ports.append(helper.make_tensor_value_info(fed, kind, None))
            if typed:
                before.append(helper.make_node("Cast", [fed], [name], to=element))
        else:
            initializers.append(
                numpy_helper.from_array(encode(values, dtype) if typed else values, name)
            )
            if typed:
                initializers[-1].data_type = element
    names = ["" if values is None else name for name, values in inputs.items()]
    node = helper.make_node(op, names, outputs, domain="ai.onnxq", **attributes)
    after = [
        helper.make_node("Cast", [y], [f"{y}.out"], to=TensorProto.FLOAT) for y in outputs if y
    ]
    results = [helper.make_tensor_value_info(n.output[0], TensorProto.FLOAT, None) for n in after]
    graph = helper.make_graph([*before, node, *after], "case", ports, results, initializers)
    opsets = [helper.make_opsetid("", 19), helper.make_opsetid("ai.onnxq", 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), feeds


def case_model(case: Case) -> tuple[onnx.ModelProto, dict[str, np.ndarray]]:
    outputs = [f"y{i}" for i in range(len(case.output_shapes()))]
    return node_model(case.op, case.dtype, case.inputs(), case.attributes, outputs)


def check_in_session(case: Case, device: str) -> None:
    model, feeds = case_model(case)
    try:
        outputs = runtime.session(model, device, threads=2).run(None, feeds)
    except Exception as error:  # whatever stops a session is a finding here
        raise CheckFailed(f"{case.name}: {runtime.error_text(error)}") from error
    verify(case, outputs, device=device)
