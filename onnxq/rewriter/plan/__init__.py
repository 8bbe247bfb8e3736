"""Decide what happens to each site. The plan is plain data, and making it changes nothing."""

from onnxq.rewriter.plan.edges import RoundedEdge
from onnxq.rewriter.plan.planner import make_plans
from onnxq.rewriter.plan.records import Member, Plan, ReadyWeight, WeightGroup, WeightJob

__all__ = ["Member", "Plan", "ReadyWeight", "RoundedEdge", "WeightGroup", "WeightJob", "make_plans"]
