"""What the summary says of each attention."""

from typing import Any

from onnxq.analysis.attention.records import CROSS, OURS, FusedAttention
from onnxq.rewriter.plan.attention.records import AttentionPlan


def describe_attention(plan: AttentionPlan) -> list[dict[str, Any]]:
    fused = [
        {"layer": a.layer, "node": a.node.name, "op": _op(a), "features": _features(a)}
        | {"reason": None}
        for a in plan.fused
    ]
    left = [
        {"layer": a.layer, "node": a.node.name, "op": None, "features": [], "reason": a.reason}
        for a in plan.left
    ]
    return sorted([*fused, *left], key=lambda entry: (entry["layer"] is None, entry["layer"]))


def _op(fused: FusedAttention) -> str:
    return f"ai.onnxq {fused.op}" if fused.op in (OURS, CROSS) else fused.op


def _features(fused: FusedAttention) -> list[str]:
    form, feeds = fused.form, fused.feeds
    features = {
        "causal": form.causal,
        f"window {form.window}": form.window,
        "padding": "mask" in feeds,
        "bias": fused.bias or "bias" in feeds,
        "soft cap": form.softcap,
        "sinks": fused.sinks is not None,
        "q/k norm": fused.gains,
        "RoPE": form.rotary_size,
        f"{form.cache or fused.dtype} cache": "past_key" in feeds,
    }
    return [name for name, is_there in features.items() if is_there]
