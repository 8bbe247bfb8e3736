"""What a user should know of a plan: options that do nothing, and limits of the result."""

from collections.abc import Iterator

from onnxq.errors import some
from onnxq.graph import Model
from onnxq.graph.edit import duplicate_nodes
from onnxq.graph.products import is_quantized_op
from onnxq.rewriter.options import ACTIVATION_OPTIONS, WEIGHT_OPTIONS, flag
from onnxq.rewriter.plan.attention import attention_notes
from onnxq.rewriter.plan.formats import stored_packing
from onnxq.rewriter.plan.records import Plan
from onnxq.rewriter.plan.selection import Picked


def notes_on(model: Model, plan: Plan, picked: Picked) -> Iterator[str]:
    if not plan.changes_model:
        cause = " that is not already quantized" if any(map(is_quantized_op, model.nodes())) else ""
        yield f"there is nothing to quantize{cause}: the model is copied as it is"
    elif duplicates := duplicate_nodes(model):
        yield f"renamed {len(duplicates)} nodes that had the name of another"
    yield from _idle_options(plan)
    yield from _widened_weights(plan)
    yield from attention_notes(plan.attention, plan.settings)
    yield from _overruled_flags(plan, picked)
    if plan.hidden_sites:
        hidden = some([f"{site.label} (in {site.hidden})" for site in plan.hidden_sites], most=3)
        yield f"not rounded, because they are inside fused ops: {hidden}"
    if any(rounding.format.stochastic for rounding in plan.rounded_sites.values()):
        yield "stochastic rounding has no function body: the model needs onnxq's op library"
    yield from dict.fromkeys(filter(None, (job.format.caution for job in plan.jobs)))


def _widened_weights(plan: Plan) -> Iterator[str]:
    target = plan.settings.target
    widths = {job.format.bits: stored_packing(job.format, target).bits for job in plan.jobs}
    for bits, stored in sorted(widths.items()):
        if stored != bits:
            yield (
                f"--target {target} has no {bits}-bit weights, so they are stored in {stored} "
                f"bits. Asking for {stored} bits gives the same size, and loses less"
            )


def _idle_options(plan: Plan) -> Iterator[str]:
    settings = plan.settings
    for_activations = [flag(name) for name in settings.options if name in ACTIVATION_OPTIONS]
    if for_activations and not plan.edges:
        yield (
            f"{some(for_activations)} had no effect: no activation site is selected. "
            "Try --sites weights,linear_in"
        )
    for_weights = [flag(name) for name in WEIGHT_OPTIONS if name in settings.flags]
    if for_weights and plan.edges and not plan.jobs:
        yield f"{some(for_weights)} had no effect: no weight is quantized"
    elif plan.jobs and not plan.matrix_jobs:
        idle = [name for name in for_weights if name != "--method"]
        if idle:
            yield f"{some(idle)} had no effect: the only weights are filters, which are 8-bit"
    if "calibration" in settings.options and not plan.needs_data:
        yield "--calibration had no effect: no weight uses the gptq method"
    if "tokenizer" in settings.flags and not settings.calibration:
        yield "--tokenizer had no effect: it is for the text of --calibration"
    if settings.target == "qdq" and "compute" in settings.options and plan.matrix_jobs:
        yield "--compute has no effect with --target qdq: the runtime decides how to multiply"


def _overruled_flags(plan: Plan, picked: Picked) -> Iterator[str]:
    weight_sites = [site for job in plan.matrix_jobs for site in job.sites]
    for names, sites in ((WEIGHT_OPTIONS, weight_sites), (ACTIVATION_OPTIONS, plan.rounded_sites)):
        for name in sorted(plan.settings.flags.intersection(names)):
            given = plan.settings.options[name]
            if sites and all(picked.get(site, {}).get(name, given) != given for site in sites):
                yield f"{flag(name)} had no effect: the recipe's rules set {name} for every site"
