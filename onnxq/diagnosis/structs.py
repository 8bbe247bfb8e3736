"""A case as the C struct of its op, given the addresses of its tensors."""

import math
from typing import Any

import numpy as np

from onnxq.diagnosis import experts
from onnxq.diagnosis.attention.case import AttentionCase
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.elements import ONNX_TYPES, STORAGE
from onnxq.running import binding


def describe(
    case: Case, inputs: dict[str, Any], addresses: dict[str, int], outputs: list[int]
) -> binding.Op:
    attributes, element = case.attributes, ONNX_TYPES[case.dtype]
    if case.op == "QuantizeDequantize":
        return _rounding(case, addresses["X"], outputs[0])
    if isinstance(case, AttentionCase):
        return _attention(case, inputs, addresses, outputs)
    if case.op == "Greedy":
        rows, columns = math.prod(case.shape[:-1]), case.shape[-1]
        return binding.Greedy(addresses["logits"], outputs[0], rows, columns, element)
    weight = binding.Weight(
        *map(addresses.get, ("codes", "scales", "zeros")),
        n=attributes["N"],
        k=attributes["K"],
        bits=case.bits,
        block_size=attributes["block_size"],
        scale_type=ONNX_TYPES[inputs["scales"].dtype.name],
    )
    if isinstance(case, experts.ExpertCase):
        return experts.describe(case, weight, addresses, outputs[0])
    if case.op == "Dequantize":
        return binding.Gather(weight, output=outputs[0], count=weight.n, type=element)
    if case.op == "QuantGather":
        count, width = inputs["indices"].size, inputs["indices"].itemsize
        return binding.Gather(weight, addresses["indices"], outputs[0], count, width, element)
    *outputs, normed = outputs if attributes.get("normed") else (*outputs, 0)
    return binding.QuantMatMul(
        weight,
        *map(addresses.get, ("A", "bias", "residual")),
        outputs=tuple(outputs),
        widths=tuple(shape[-1] for shape in case.output_shapes()[: len(outputs)]),
        m=math.prod(case.shape),
        type=element,
        compute=binding.COMPUTES.index(attributes["compute"]),
        gate=binding.GATES.index(attributes.get("gate", "")),
        gain=addresses.get("gain"),
        shift=addresses.get("shift"),
        norm=binding.NORMS.index(attributes.get("norm", "")),
        epsilon=attributes.get("epsilon", 1e-5),
        constant_weight="constant" in case.traits,
        activation=binding.GATES.index(attributes.get("activation", "")),
        normed=normed,
    )


def _rounding(case: Case, source: int, output: int) -> binding.Round:
    attributes, count = case.attributes, math.prod(case.shape)
    columns = count if attributes["scope"] == "tensor" or not case.shape else case.shape[-1]
    return binding.Round(
        source,
        output,
        rows=count // max(columns, 1),
        columns=columns,
        group_size=min(attributes.get("group_size", columns), columns),
        bits=case.bits,
        type=ONNX_TYPES[case.dtype],
        format=binding.FORMATS.index(attributes.get("format", "int")),
        grid=binding.GRIDS.index(attributes.get("grid", "standard")),
        **{name: attributes.get(name, 0) for name in ("seed", "site", "asymmetric", "stochastic")},
    )


def _attention(
    case: AttentionCase, inputs: dict[str, Any], addresses: dict[str, int], outputs: list[int]
) -> binding.Attention:
    settings, (batch, tokens) = case.settings, case.shape
    names = ("output", "present_key", "present_value")
    pointers = addresses | dict(zip(names, outputs, strict=False))
    pointers.pop("total", None)
    if case.is_cross:
        pointers["past_key"], pointers["past_value"] = pointers.pop("key"), pointers.pop("value")
    op = binding.Attention(batch=batch, tokens=tokens, total=case.total, **pointers)
    op.type = ONNX_TYPES[case.dtype]
    op.cache = binding.CACHES.index(settings.pop("cache"))
    op.compute_int16 = settings.pop("compute", "float") == "int16"
    for name, value in settings.items():
        setattr(op, name, value)
    op.query_stride = inputs["query"].shape[-1]
    op.key_stride = op.value_stride = op.kv_heads * op.head_size
    if inputs["key"] is None:
        head_bytes = op.head_size * np.dtype(STORAGE[case.dtype]).itemsize
        op.key = op.query + op.heads * head_bytes
        op.value = op.key + op.kv_heads * head_bytes
        op.key_stride = op.value_stride = op.query_stride
    if case.is_cross:
        op.cross, op.past_slots = True, case.total
    if case.past is not None:
        op.past_slots, op.present_slots = case.past, case.slots
    if inputs["mask"] is not None:
        op.mask_bytes = inputs["mask"].itemsize
    if inputs["bias"] is not None:
        shape = inputs["bias"].shape
        op.bias_strides[:] = [math.prod(shape[i + 1 :]) if shape[i] > 1 else 0 for i in range(3)]
    if (cos := inputs.get("cos")) is not None:
        op.rotary_size, op.rope_rows = 2 * cos.shape[-1], math.prod(cos.shape[:-1])
        op.rope_per_token = cos.ndim == 3
        by_token = cos if op.rope_per_token else inputs["positions"]
        if by_token is not None and len(by_token) > 1:
            op.rope_batch_stride = tokens
    return op
