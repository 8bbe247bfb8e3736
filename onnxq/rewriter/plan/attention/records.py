"""What the plan says of each attention."""

from dataclasses import dataclass, field

from onnxq.analysis.attention.records import FusedAttention
from onnxq.graph import Node


@dataclass(frozen=True, eq=False)
class LeftAttention:
    layer: int | None
    node: Node
    reason: str


@dataclass(frozen=True)
class AttentionPlan:
    fused: list[FusedAttention] = field(default_factory=list)
    left: list[LeftAttention] = field(default_factory=list)
