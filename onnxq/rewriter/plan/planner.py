"""From a model and settings to a plan. Whatever must be refused is refused here."""

from collections.abc import Mapping

from onnxq.errors import InputError
from onnxq.graph import Model, find_weights, infer_types
from onnxq.graph.opset import raise_opset
from onnxq.graph.products import is_quantized_op
from onnxq.rewriter.plan.activations import plan_activations, some
from onnxq.rewriter.plan.data import Plan, ReadyWeight, WeightGroup
from onnxq.rewriter.plan.formats import plan_weights
from onnxq.rewriter.plan.fusion import plan_fusions
from onnxq.rewriter.plan.selection import is_weight_site, pick_sites
from onnxq.rewriter.settings import ACTIVATION_OPTIONS, Settings
from onnxq.rewriter.targets import TARGETS
from onnxq.tagging import tag


def make_plan(
    model: Model, settings: Settings, ready: Mapping[str, ReadyWeight] | None = None
) -> Plan:
    """If the opset must rise, the plan is for a converted model: use `plan.model`."""
    plan = _plan_as_is(model, settings, ready or {})
    if plan.opset > model.opset:
        plan = _plan_as_is(raise_opset(model, plan.opset), settings, ready or {})
    return plan


def _plan_as_is(model: Model, settings: Settings, ready: Mapping[str, ReadyWeight]) -> Plan:
    target = TARGETS[settings.target]
    target.rounding_opset(settings.activation_format({}))
    infer_types(model)
    weights = find_weights(model)
    sites = tag(model, weights)
    picked, excluded = pick_sites(model, sites, settings)
    jobs, skipped, weight_warnings = plan_weights(
        model, weights, sites, picked, excluded, settings, ready
    )
    edges, roundings, rounding_warnings = plan_activations(picked, settings)

    hidden = [site for site in picked if site.hidden and not is_weight_site(site)]
    if hidden and len(hidden) == len(picked):
        raise InputError(f"every selected site is hidden inside a fused {hidden[0].hidden} node")
    formats = {rounding.format for rounding in roundings.values()}
    opsets = [*map(target.rounding_opset, formats), target.WEIGHT_OPSET if jobs else 0]
    if settings.target == "onnxq" and settings.options.get("fuse", True):
        groups = plan_fusions(model, jobs, edges)
    else:
        groups = [WeightGroup([job]) for job in jobs]
    warnings = weight_warnings + rounding_warnings
    plan = Plan(
        model,
        settings,
        sites,
        jobs,
        groups,
        skipped,
        edges,
        roundings,
        hidden,
        max(opsets),
        warnings,
    )
    warnings += _warnings(plan)
    return plan


def _warnings(plan: Plan) -> list[str]:
    options, target = plan.settings.options, plan.settings.target
    formats = {job.format for job in plan.jobs}
    unused = [f"--{name.replace('_', '-')}" for name in options if name in ACTIVATION_OPTIONS]
    hidden = some([f"{site.label} (in {site.hidden})" for site in plan.hidden_sites], most=3)
    is_idle = not (plan.jobs or plan.edges)
    was_quantized = is_idle and any(map(is_quantized_op, plan.model.nodes()))
    cause = " that is not already quantized" if was_quantized else ""
    messages = {
        f"there is nothing to quantize{cause}: the model is copied as it is": is_idle,
        f"{some(unused)} had no effect: no activation site is selected. "
        "Try --sites weights,linear_in": unused and not plan.edges,
        f"not rounded, because they are inside fused ops: {hidden}": plan.hidden_sites,
        "TensorRT refuses asymmetric weights; OpenVINO and ONNX Runtime accept them": (
            target == "qdq" and not all(format.symmetric for format in formats)
        ),
        "TensorRT refuses asymmetric activations; OpenVINO and ONNX Runtime accept them": (
            target == "qdq" and any(r.format.asymmetric for r in plan.rounded_sites.values())
        ),
        "--compute has no effect with --target qdq: the runtime decides how to multiply": (
            target == "qdq" and "compute" in options
        ),
        "stochastic rounding has no function body: the model needs onnxq's op library": any(
            rounding.format.stochastic for rounding in plan.rounded_sites.values()
        ),
    }
    return [message for message, applies in messages.items() if applies]
