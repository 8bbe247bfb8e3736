"""From a model and settings to a plan. Whatever must be refused is refused here."""

from collections.abc import Mapping
from dataclasses import replace

from onnxq.errors import InputError
from onnxq.graph import Model, find_weights, infer_types
from onnxq.graph.opset import raise_opset
from onnxq.graph.stacked import spell_out_experts
from onnxq.rewriter.normalize.runtime_ops import open_runtime_ops
from onnxq.rewriter.plan.activations import plan_activations
from onnxq.rewriter.plan.attention import Bench, plan_attention
from onnxq.rewriter.plan.experts import plan_experts
from onnxq.rewriter.plan.filters import FILTER_OPSET, plan_filters
from onnxq.rewriter.plan.formats import plan_weights
from onnxq.rewriter.plan.fusion import plan_products
from onnxq.rewriter.plan.notes import notes_on
from onnxq.rewriter.plan.records import Plan, ReadyWeight, WeightGroup
from onnxq.rewriter.plan.selection import is_weight_site, pick_sites
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.targets import TARGETS
from onnxq.tagging import survey


def make_plan(
    model: Model, settings: Settings, ready: Mapping[str, ReadyWeight] | None = None
) -> tuple[Model, Plan]:
    """The model that the plan is for, which may have other nodes or a higher opset."""
    model = open_runtime_ops(spell_out_experts(model), settings)
    plan = _plan_as_is(model, settings, ready or {})
    if plan.opset > model.opset:
        model = raise_opset(model, plan.opset)
        plan = _plan_as_is(model, settings, ready or {})
    return model, plan


def _plan_as_is(model: Model, settings: Settings, ready: Mapping[str, ReadyWeight]) -> Plan:
    target = TARGETS[settings.target]
    target.rounding_opset(settings.activation_format({}))
    infer_types(model)
    weights = find_weights(model)
    sites, attentions = survey(model, weights)
    picked, excluded = pick_sites(model, sites, settings)
    jobs, skipped, weight_notes = plan_weights(
        model, weights, sites, picked, excluded, settings, ready
    )
    filters, float_filters = plan_filters(model, sites, picked, excluded, settings, jobs)
    edges, roundings, rounding_notes = plan_activations(picked, settings)

    hidden = [site for site in picked if site.hidden and not is_weight_site(site)]
    if hidden and len(hidden) == len(picked):
        raise InputError(f"every selected site is hidden inside a fused {hidden[0].hidden} node")
    formats = {rounding.format for rounding in roundings.values()}
    opsets = [*map(target.rounding_opset, formats), target.WEIGHT_OPSET if jobs else 0]
    opsets.append(FILTER_OPSET if filters else 0)
    rounded = {edge.tensor: edge for edge in edges}
    uses = [use for job in (*jobs, *filters) for use in job.uses]
    bench = Bench(model, weights, uses, rounded)
    if settings.fuses_products:
        norms, groups = plan_products(bench, jobs, rounded)
    else:
        norms, groups = [], [WeightGroup([job]) for job in jobs]
    experts, expert_notes = plan_experts(model, jobs, rounded, settings)
    plan = Plan(
        settings=settings,
        sites=sites,
        jobs=[*jobs, *filters],
        groups=[*groups, *(WeightGroup([job]) for job in filters)],
        skipped=skipped | float_filters,
        edges=edges,
        rounded_sites=roundings,
        hidden_sites=hidden,
        attention=plan_attention(bench, attentions, settings, has_weights=bool(jobs)),
        norms=norms,
        opset=max(opsets),
        experts=experts,
    )
    notes = (*weight_notes, *rounding_notes, *expert_notes, *notes_on(model, plan, picked))
    return replace(plan, notes=notes)
