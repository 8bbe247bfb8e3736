"""What ONNX specifies of each standard op.

ONNX's own checker wants whole models, and refuses some that ONNX Runtime runs.
"""

from functools import cache
from typing import Any

import onnx
from onnx import AttributeProto
from onnx.defs import OpSchema

from onnxq.errors import InputError


@cache
def schema_of(op: str, opset: int) -> OpSchema | None:
    try:
        return onnx.defs.get_schema(op, opset)
    except (
        onnx.defs.SchemaError,
        TypeError,
    ):  # the latter for a name or opset that C++ cannot take
        return None


@cache
def _requirements(op: str, opset: int) -> tuple[int, int, dict[str, int]]:
    """How many inputs and outputs an op must have, and its attributes' types."""
    schema = schema_of(op, opset)
    if schema is None:
        return 0, 0, {}
    single = OpSchema.FormalParameterOption.Single
    inputs = sum(parameter.option == single for parameter in schema.inputs)
    attributes: dict[str, Any] = schema.attributes  # the stubs hide that their types are integers
    types = {name: int(attribute.type) for name, attribute in attributes.items()}
    return min(inputs, schema.min_input), schema.min_output, types


def check_node(node: onnx.NodeProto, opset: int) -> None:
    """Refuse a standard node that lacks what the passes take for granted."""
    inputs, outputs, types = _requirements(node.op_type, opset)
    if sum(map(bool, node.input)) < inputs or len(node.output) < outputs:
        raise InputError(
            f"{node.op_type} node '{node.name}' lacks an input or output that it needs"
        )
    for attribute in node.attribute:
        if attribute.type not in (
            types.get(attribute.name, attribute.type),
            AttributeProto.UNDEFINED,
        ):
            raise InputError(
                f"{node.op_type} node '{node.name}' has the wrong type of '{attribute.name}'"
            )
