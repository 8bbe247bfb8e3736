"""Decide which attentions become one node. See docs/attention.md."""

from onnxq.analysis.attention.records import FusedAttention
from onnxq.rewriter.plan.attention.choosing import plan_attention
from onnxq.rewriter.plan.attention.describing import describe_attention
from onnxq.rewriter.plan.attention.records import AttentionPlan

__all__ = [
    "AttentionPlan",
    "FusedAttention",
    "describe_attention",
    "plan_attention",
]
