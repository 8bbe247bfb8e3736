"""The site names, with their kinds and tags. The order is that of the data through a block."""

from typing import Literal

Kind = Literal["linear", "activation", "operator", "embedding", "filter"]

_LINEAR = ("linear", "weights")
_EXPERT = (*_LINEAR, "experts")

TABLE: dict[str, tuple[Kind, tuple[str, ...]]] = {
    "embed": ("embedding", ("weights",)),
    "re_attn_out_re": ("activation", ("residual",)),
    "re_attn_out_fx": ("activation", ("residual",)),
    "ln_attn": ("operator", ("layernorm",)),
    "ln_attn_in": ("activation", ("layernorm",)),
    "ln_attn_out": ("activation", ("layernorm", "te_like")),
    "attn_qkv_sum": ("activation", ("attn", "te_like")),
    "attn_q_in": ("activation", ("attn", "te_like")),
    "attn_k_in": ("activation", ("attn", "te_like")),
    "attn_v_in": ("activation", ("attn", "te_like")),
    "attn_qkv": ("linear", _LINEAR),
    "attn_q": ("linear", _LINEAR),
    "attn_k": ("linear", _LINEAR),
    "attn_v": ("linear", _LINEAR),
    "attn_q_out": ("activation", ("attn", "te_like")),
    "attn_k_out": ("activation", ("attn", "te_like")),
    "attn_v_out": ("activation", ("attn", "te_like")),
    "attn_proj_in": ("activation", ("attn", "te_like")),
    "attn_proj": ("linear", _LINEAR),
    "add_attn": ("operator", ("residual",)),
    "add_attn_in_re": ("activation", ("residual",)),
    "add_attn_in_fx": ("activation", ("residual", "te_like")),
    "re_mlp_out_re": ("activation", ("residual",)),
    "re_mlp_out_fx": ("activation", ("residual",)),
    "ln_mlp": ("operator", ("layernorm",)),
    "ln_mlp_in": ("activation", ("layernorm",)),
    "ln_mlp_out": ("activation", ("layernorm", "te_like")),
    "mlp_act_sum": ("activation", ("mlp", "te_like")),
    "mlp_act_gate": ("activation", ("mlp", "te_like")),
    "mlp_act_up": ("activation", ("mlp", "te_like")),
    "router": ("linear", _LINEAR),
    "mlp_gate_up": ("linear", _LINEAR),
    "mlp_gate": ("linear", _LINEAR),
    "mlp_up": ("linear", _LINEAR),
    "mlp_gelu": ("operator", ("gelu",)),
    "mlp_act_in": ("activation", ("mlp", "te_like")),
    "mlp_act_out": ("activation", ("mlp",)),
    "mul_act": ("operator", ("gelu",)),
    "mul_act_in1": ("activation", ("gelu",)),
    "mul_act_in2": ("activation", ("gelu", "te_like")),
    "mul_act_out": ("activation", ("gelu", "te_like")),
    "mlp_down": ("linear", _LINEAR),
    "expert_gate_up": ("linear", _EXPERT),
    "expert_gate": ("linear", _EXPERT),
    "expert_up": ("linear", _EXPERT),
    "expert_down": ("linear", _EXPERT),
    "expert_other": ("linear", _EXPERT),
    "add_mlp": ("operator", ("residual",)),
    "add_mlp_in_re": ("activation", ("residual",)),
    "add_mlp_in_fx": ("activation", ("residual", "te_like")),
    "other": ("linear", _LINEAR),
    "conv_in": ("activation", ()),
    "conv": ("filter", ("filters",)),
    "conv_out": ("activation", ()),
    "rnn_input": ("filter", ("filters", "recurrent")),
    "rnn_hidden": ("filter", ("filters", "recurrent")),
    "lm_head": ("linear", ("weights",)),
}

DEFAULT_SITES = ("weights", "filters")
AROUND_CONV = ("conv_in", "conv_out")  # `--filters int8` rounds these

# The activation sites that each operator site stands for.
OPERATORS = {
    "ln_attn": ("ln_attn_in", "ln_attn_out"),
    "ln_mlp": ("ln_mlp_in", "ln_mlp_out"),
    "add_attn": ("add_attn_in_re", "add_attn_in_fx"),
    "add_mlp": ("add_mlp_in_re", "add_mlp_in_fx"),
    "mul_act": ("mul_act_in1", "mul_act_in2", "mul_act_out"),
    "mlp_gelu": ("mlp_act_in", "mlp_act_out"),
}

# `linear_in` is in no row: which edge feeds a linear depends on the architecture.
TAGS = ("all", "linear_in", *sorted({tag for _, tags in TABLE.values() for tag in tags}))

_POSITIONS = {name: position for position, name in enumerate(TABLE)}


def table_position(name: str) -> int:
    """Where a name sorts. Those that selectors make up come last."""
    return _POSITIONS.get(name, len(TABLE))
