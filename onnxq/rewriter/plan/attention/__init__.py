"""Decide which attentions become one node. See docs/attention.md."""

from onnxq.analysis.attention.records import AttentionPlan, FusedAttention
from onnxq.analysis.probes import Bench
from onnxq.rewriter.plan.attention.choosing import attention_notes, plan_attention
from onnxq.rewriter.plan.attention.describing import describe_attention

__all__ = [
    "AttentionPlan",
    "Bench",
    "FusedAttention",
    "attention_notes",
    "describe_attention",
    "plan_attention",
]
