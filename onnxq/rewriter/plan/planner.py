"""From a model's graphs and the settings to a plan for each, or else a refusal."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from onnxq.analysis.probes import Prober
from onnxq.analysis.weights import find_weights
from onnxq.errors import InputError
from onnxq.graph import Model, Weight, infer_types
from onnxq.graph.ops import DOMAIN
from onnxq.rewriter.normalize import normalize, with_opset
from onnxq.rewriter.plan.activations import plan_activations
from onnxq.rewriter.plan.attention import plan_attention
from onnxq.rewriter.plan.convolutions import (
    INTEGER_OPSET,
    conv_roundings,
    plan_integer_ops,
    without_conv_activations,
)
from onnxq.rewriter.plan.experts import plan_experts
from onnxq.rewriter.plan.filters import FILTER_OPSET, plan_filters
from onnxq.rewriter.plan.formats import plan_weights
from onnxq.rewriter.plan.fusion import plan_linears, plan_runtime_linears
from onnxq.rewriter.plan.records import Plan, ReadyWeight, WeightGroup
from onnxq.rewriter.plan.selection import Picked, TaggedGraph, is_weight_site, pick_sites
from onnxq.rewriter.plan.ties import find_ties, pick_together
from onnxq.rewriter.settings import Settings
from onnxq.tagging import Attention, Site, sites_in, survey

Graphs = Sequence[tuple[str, Model]]  # each with its role


class _Surveyed(NamedTuple):
    graph: TaggedGraph
    weights: Sequence[Weight]
    attentions: Sequence[Attention]


def make_plans(
    graphs: Graphs, settings: Settings, ready: Mapping[str, ReadyWeight] | None = None
) -> list[Plan]:
    """Each plan holds the model that it is for, which may have other nodes or a higher opset."""
    settings.target.rounding_opset(settings.activation_format({}))
    graphs = [(role, normalize(model, settings)) for role, model in graphs]
    plans = _plan_all(graphs, settings, ready or {})
    # Which opset is needed follows from what is quantized, so only a plan can tell.
    if any(plan.opset > plan.model.opset for plan in plans):
        graphs = [(plan.role, with_opset(plan.model, plan.opset)) for plan in plans]
        plans = _plan_all(graphs, settings, ready or {})
    return plans


def _plan_all(graphs: Graphs, settings: Settings, ready: Mapping[str, ReadyWeight]) -> list[Plan]:
    surveys = [_survey(role, model) for role, model in graphs]
    picked, excluded = pick_sites([each.graph for each in surveys], settings)
    ties = find_ties([each.graph for each in surveys])
    for tie in ties:
        pick_together(tie, picked, excluded, settings)
    plans = []
    for each in surveys:
        own = {site: picked[site] for site in sites_in(each.graph.model, each.graph.sites, picked)}
        plans.append(_plan(each, own, excluded, settings, ready))
    for job in (job for plan in plans for job in plan.jobs):
        job.tied = any(tie.head in job.sites for tie in ties)
    hidden = [site for plan in plans for site in plan.hidden_sites]
    if hidden and len(hidden) == len(picked):
        raise InputError(f"every selected site is hidden inside a fused {hidden[0].hidden} node")
    if settings.cache:
        _check_cache_found(plans, surveys, settings.cache)
    return plans


def _survey(role: str, model: Model) -> _Surveyed:
    infer_types(model)
    weights = find_weights(model)
    sites, attentions = survey(model, weights)
    return _Surveyed(TaggedGraph(role, model, sites), weights, attentions)


def _check_cache_found(plans: Sequence[Plan], surveys: Sequence[_Surveyed], cache: str) -> None:
    if any("past_key" in fused.feeds for plan in plans for fused in plan.attention.fused):
        return
    left = [attention for plan in plans for attention in plan.attention.left]
    cause = f": {left[0].reason}" if left else ""
    if any(attention.node.domain == DOMAIN for each in surveys for attention in each.attentions):
        cause = ": it is fused already, so rewrite the original model"
    raise InputError(f"--cache {cache} found no attention with a cache to fuse{cause}")


def _plan(
    surveyed: _Surveyed,
    picked: Picked,
    excluded: set[Site],
    settings: Settings,
    ready: Mapping[str, ReadyWeight],
) -> Plan:
    (role, model, sites), weights, attentions = surveyed
    target = settings.target
    jobs, skipped, weight_notes = plan_weights(
        model, weights, sites, picked, excluded, settings, ready
    )
    filters, float_filters = plan_filters(model, sites, picked, excluded, settings, jobs)
    to_round = without_conv_activations(picked) if settings.integer_convolutions else picked
    edges, roundings, rounding_notes = plan_activations(to_round, settings)

    formats = {rounding.format for rounding in roundings.values()}
    opsets = [*map(target.rounding_opset, formats), target.WEIGHT_OPSET if jobs else 0]
    rounded = {edge.tensor: edge for edge in edges}
    uses = [use for job in (*jobs, *filters) for use in job.uses]
    prober = Prober(model, weights, uses, rounded)
    if settings.fuses_linears:
        norms, groups = plan_linears(prober, jobs, rounded)
    elif settings.fuse and target.HAS_MATMUL:
        joins_qkv = settings.attention == "gqa"
        norms, groups = [], plan_runtime_linears(prober, jobs, rounded, joins_qkv=joins_qkv)
    else:
        norms, groups = [], [WeightGroup([job]) for job in jobs]
    experts, expert_notes = plan_experts(prober, jobs, rounded, settings)

    in_float = {edge.tensor for site in excluded for edge in site.edges} | rounded.keys()
    absorbed = {node for group in groups for node in group.tail}
    integer_jobs = [job for job in filters if job.integer]
    integer_ops, not_integer = plan_integer_ops(model, integer_jobs, in_float, absorbed)
    filters = [job for job in filters if job.weight not in not_integer]
    opsets += [INTEGER_OPSET if job.integer else FILTER_OPSET for job in filters]
    return Plan(
        model=model,
        role=role,
        settings=settings,
        sites=sites,
        picked=picked,
        jobs=[*jobs, *filters],
        groups=[*groups, *(WeightGroup([job]) for job in filters)],
        skipped=skipped | float_filters | not_integer,
        edges=edges,
        rounded_sites={**roundings, **conv_roundings(sites, integer_ops, settings)},
        hidden_sites=[site for site in picked if site.hidden and not is_weight_site(site)],
        attention=plan_attention(prober, attentions, settings, has_weights=bool(jobs)),
        norms=norms,
        opset=max(opsets),
        experts=experts,
        integer_ops=integer_ops,
        notes=(*weight_notes, *rounding_notes, *expert_notes),
    )
