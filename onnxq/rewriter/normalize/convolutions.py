"""Fold into each Conv what would keep it from ONNX Runtime's integer kernel.

- A Pad with zeros before it becomes its own padding.
- A BatchNormalization after it, or a Mul or Add by one constant a channel, goes into its weight
  and bias.

A runtime folds these into a float Conv by itself, but cannot once the Conv is quantized.
"""

import numpy as np
from onnx import numpy_helper

from onnxq.graph import Constant, Model, Node, Tensor, to_proto
from onnxq.graph.ir import only_reader, other_input, producer


def fold_into_convolutions(source: Model) -> Model:
    """A new model that computes the same, or this one if there is nothing to fold."""
    model = Model(source.proto, source.path, source.files)
    unread, folded = model.graph.unread(), False
    for conv in [node for node in model.graph.nodes if node.is_op("Conv")]:
        folded |= _fold_padding(model, conv)
        while _fold_affine(model, conv):
            folded = True
    if not folded:
        return source
    model.graph.cleanup(keep=unread)
    return Model(to_proto(model), source.path, source.files)


def _fold_padding(model: Model, conv: Node) -> bool:
    pad = producer(conv.inputs[0])
    if not (pad and pad.is_op("Pad") and pad.attrs.get("mode", "constant") == "constant"):
        return False
    if pad.input(3) or conv.attrs.get("auto_pad", "NOTSET") not in ("NOTSET", "VALID"):
        return False
    fixed = model.constants.fixed_value
    amounts = pad.attrs.get("pads", fixed(pad.input(1)))
    filling = fixed(pad.inputs[2]) if pad.input(2) else pad.attrs.get("value", 0)
    if amounts is None or filling is None or np.any(filling) or min(amounts) < 0:
        return False
    by_axis = np.reshape(amounts, (2, -1))
    if by_axis[:, :2].any():  # the batch and the channels
        return False
    pads = by_axis[:, 2:].ravel() + conv.attrs.get("pads", 0)
    conv.inputs[0] = pad.inputs[0]
    conv.attrs |= {"pads": pads.tolist(), "auto_pad": "NOTSET"}
    conv.source = None  # or it would be written with the attributes that it came with
    return True


def _fold_affine(model: Model, conv: Node) -> bool:
    after = only_reader(conv.outputs[0])
    if not (after and after.is_op("BatchNormalization", "Mul", "Add")):
        return False
    constants = model.constants
    if after.graph is not model.graph or constants.is_dequantized(conv.inputs[1]):
        return False
    weight = constants.fixed_value(conv.inputs[1])
    bias = constants.fixed_value(conv.inputs[2]) if conv.input(2) else np.zeros(1)
    if weight is None or bias is None or not (affine := _affine(model, after, conv, weight)):
        return False
    gain, shift = (np.broadcast_to(part, len(weight)) for part in affine)
    with np.errstate(all="ignore"):
        weight = (weight.T.astype(np.float64) * gain).T.astype(weight.dtype)
        bias = (bias.astype(np.float64) * gain + shift).astype(weight.dtype)
    if not (np.isfinite(weight).all() and np.isfinite(bias).all()):
        return False
    old, output = conv.inputs[1], after.outputs[0]
    new = weight if not after.is_op("Add") else None
    conv.inputs = [
        conv.inputs[0],
        old if new is None else _in_place_of(model, old, new),
        model.graph.add_constant(
            numpy_helper.from_array(bias, model.fresh_name(f"{old.name}/bias"))
        ),
    ]
    after.detach()
    conv.outputs[0] = output
    return True


def _affine(
    model: Model, node: Node, conv: Node, weight: np.ndarray
) -> tuple[np.ndarray, np.ndarray] | None:
    """The gain and the shift that a node gives each of the Conv's channels, if that is all."""
    fixed, channels = model.constants.fixed_value, len(weight)
    if node.is_op("BatchNormalization"):
        values = [fixed(tensor) for tensor in node.inputs[1:]]
        vectors = [v.astype(np.float64) for v in values if v is not None and v.shape == (channels,)]
        if len(vectors) != 4 or len(node.outputs) > 1 or node.attrs.get("training_mode"):
            return None
        scale, shift, mean, variance = vectors
        gain = scale / np.sqrt(variance + node.attrs.get("epsilon", 1e-5))
        return gain, shift - gain * mean
    value = fixed(other_input(node, conv.outputs[0]))
    if value is None or value.ndim > weight.ndim or "broadcast" in node.attrs:
        return None
    shape = (1,) * (weight.ndim - value.ndim) + value.shape
    if shape[1] != value.size or value.size not in (1, channels):
        return None
    vector = value.astype(np.float64).ravel()
    return (vector, np.zeros(1)) if node.is_op("Mul") else (np.ones(1), vector)


def _in_place_of(model: Model, old: Tensor, values: np.ndarray) -> Tensor:
    """It keeps the name, which selectors know it by, unless something else reads the old one."""
    is_own = isinstance(old, Constant) and only_reader(old) is not None
    if isinstance(old, Constant) and is_own:
        del model.graph.initializers[old]
    name = old.name if is_own else model.fresh_name(old.name)
    return model.graph.add_constant(numpy_helper.from_array(values, name))
