"""Stand-ins for the layers that carry a state along the text, in place of keys and values.

transformers loops over tokens in Python, which would pin the length. Here each loop is traced as
one placeholder, which then becomes an ONNX Scan. States are float32, whatever the model's type.
"""

from typing import Any

import onnx_ir as ir
import torch
from torch.nn import functional
from transformers.activations import ACT2FN

from onnxq.exporting.placeholders import placeholder
from onnxq.exporting.state import TracedCache

# One token of each recurrence. The state comes first, among both inputs and outputs.
_STEPS = {
    "SelectiveScan": """step (state, decay, x, write, read) => (updated, y) {
        kept = Mul(state, decay)
        added = Mul(x, write)
        updated = Add(kept, added)
        y = MatMul(updated, read)
    }""",
    "GatedDeltaRule": """step (state, decay, query, key, column, value, rate) => (updated, y) {
        kept = Mul(state, decay)
        recalled = MatMul(key, kept)
        miss = Sub(value, recalled)
        correction = Mul(miss, rate)
        added = Mul(column, correction)
        updated = Add(kept, added)
        y = MatMul(query, updated)
    }""",
}


def _scan(
    kind: str, state: torch.Tensor, sequences: list[torch.Tensor], y_shape: tuple[Any, ...]
) -> tuple[torch.Tensor, torch.Tensor]:
    """The outputs and the last state. `sequences` and `y_shape` start with [batch, time]."""
    inputs = [state, *(sequence.transpose(0, 1) for sequence in sequences)]
    batch, time, *rest = y_shape
    last, y = placeholder(kind, inputs, [state.shape, (time, batch, *rest)])
    return y.transpose(0, 1), last


def expand_scan(node: ir.Node) -> list[ir.Node]:
    body = ir.from_onnx_text(
        f'<ir_version: 10, opset_import: ["": 21]> {_STEPS[node.op_type]}'
    ).graph
    # ONNX Runtime wants the shapes of a step, even where it cannot infer those of the whole.
    for inner, outer in ((body.inputs, node.inputs), (body.outputs, node.outputs)):
        for index, (value, whole) in enumerate(zip(inner, outer, strict=True)):
            assert whole is not None and whole.shape is not None
            value.dtype, value.shape = ir.DataType.FLOAT, ir.Shape(whole.shape[min(index, 1) :])
    attributes: dict[str, Any] = {"body": body, "num_scan_inputs": len(node.inputs) - 1}
    return [ir.node("Scan", node.inputs, attributes, num_outputs=2, name=node.name)]


def _convolution(
    conv1d: torch.nn.Conv1d,
    hidden_states: torch.Tensor,
    cache: TracedCache | None,
    layer_idx: int,
    activation: str | None = None,
    state_idx: int = 0,
    **_: Any,
) -> torch.Tensor:
    """As a sum of shifted copies: ONNX Runtime's Conv takes each channel alone, and is slow."""
    size = conv1d.kernel_size[0]
    cache = TracedCache({}) if cache is None else cache
    joined = cache.update_conv_state(hidden_states, layer_idx, state_idx, conv_kernel_size=size)
    by_token, y = joined.transpose(1, 2), conv1d.bias
    for tap in range(size):
        term = by_token[:, tap + 1 : (tap + 1 - size) or None] * conv1d.weight[:, 0, tap]
        y = term if y is None else y + term
    return (ACT2FN[activation](y) if activation else y).transpose(1, 2)


def _selective_scan(
    mixer: Any, cache: TracedCache | None, x: Any, step: Any, rates: Any, write: Any, read: Any
) -> torch.Tensor:
    """`x` is [batch, time, ..., width], and the state [batch, ..., width, size].

    `step` broadcasts to `x`, and `rates` to the state. `write` and `read` end in `size`.
    """
    state = None if cache is None else cache.get_recurrent_state(mixer.layer_idx)
    if state is None:
        state = x.new_zeros(x.shape[0], *x.shape[2:], write.shape[-1])
    decay = torch.exp(step[..., None] * rates)
    sequences = [decay, (x * step)[..., None], write[..., None, :], read[..., None]]
    y, state = _scan("SelectiveScan", state, sequences, (*x.shape, 1))
    if cache is not None:
        cache.update_recurrent_state(state, mixer.layer_idx)
    return y.squeeze(-1)


def _mamba(
    mixer: Any, x: Any, step: Any, write: Any, read: Any, gate: Any, cache: Any, **_: Any
) -> torch.Tensor:
    x, step, gate = (tensor.transpose(1, 2).float() for tensor in (x, step, gate))
    if mixer.dt_proj.bias is not None:
        step = step + mixer.dt_proj.bias.float()
    step, rates = functional.softplus(step), -torch.exp(mixer.A_log.float())
    y = _selective_scan(mixer, cache, x, step, rates, write.float(), read.float())
    return ((y + x * mixer.D.float()) * functional.silu(gate)).transpose(1, 2)


def _mamba2(
    mixer: Any, x: Any, write: Any, read: Any, step: Any, cache: Any, **_: Any
) -> torch.Tensor:
    x = x.float().unflatten(-1, (mixer.num_heads, mixer.head_dim))
    write, read = (
        _for_each_head(groups.float().unflatten(-1, (mixer.n_groups, -1)), mixer.num_heads)
        for groups in (write, read)
    )
    step = functional.softplus(step.float() + mixer.dt_bias.float()).clamp(*mixer.time_step_limit)
    rates = -torch.exp(mixer.A_log.float())[:, None, None]
    y = _selective_scan(mixer, cache, x, step[..., None], rates, write, read)
    return (y + x * mixer.D.float()[:, None]).flatten(2)


def _gated_delta_rule(
    query: Any,
    key: Any,
    value: Any,
    g: Any,
    beta: Any,
    initial_state: Any = None,
    use_qk_l2norm_in_kernel: bool = False,
    **_: Any,
) -> tuple[torch.Tensor, torch.Tensor]:
    batch, time, heads, width = value.shape
    query, key = (_for_each_head(x.float(), heads) for x in (query, key))
    if use_qk_l2norm_in_kernel:
        query, key = (x * torch.rsqrt((x * x).sum(-1, keepdim=True) + 1e-6) for x in (query, key))
    size, state = key.shape[-1], initial_state
    if state is None:
        state = key.new_zeros(batch, heads, size, width)
    decay, rate = (x[..., None, None] for x in (g.float().exp(), beta.float()))
    query, key_row, value_row = (x[..., None, :] for x in (query * size**-0.5, key, value.float()))
    sequences = [decay, query, key_row, key[..., None], value_row, rate]
    y, state = _scan("GatedDeltaRule", state, sequences, (batch, time, heads, 1, width))
    return y.squeeze(-2).to(value.dtype), state


def _for_each_head(groups: torch.Tensor, heads: int) -> torch.Tensor:
    """From [batch, time, groups, size], where neighbouring heads share a group."""
    count = groups.shape[2]
    return groups if count == heads else groups[:, :, torch.arange(heads) // (heads // count)]


# By the name that each family's module gives the function.
SCANS = {
    "mamba_scan_forward": _mamba,
    "mamba2_scan_forward": _mamba2,
    "torch_chunk_gated_delta_rule": _gated_delta_rule,
}
STAND_INS = {"causal_conv1d_forward": _convolution, **SCANS}
EXPANSIONS = dict.fromkeys(_STEPS, expand_scan)
