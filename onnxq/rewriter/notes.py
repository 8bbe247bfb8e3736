"""The warnings on a model's plans: options that do nothing, and limits of the result.

The graphs are judged together, since an option that is idle in one may act in another.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence

from onnxq.errors import some
from onnxq.graph.edit import duplicate_nodes
from onnxq.graph.linear_spellings import is_quantized_op
from onnxq.rewriter.options import ACTIVATION_OPTIONS, WEIGHT_OPTIONS, flag
from onnxq.rewriter.plan import Plan
from onnxq.rewriter.plan.attention.records import LeftAttention

# For each kind of Note. The numbered fields are its details.
_SENTENCES = {
    "shared_weight": "{subjects} share the weight '{0}', so all get {1}",
    "rounded_already": "rounded already, and left as they are: {subjects}",
    "returned_input": "{subjects} is returned as it came in, unrounded",
    "separate_experts": "the experts of {subjects} stay separate MatMuls, which is slower: {0}",
}


def warnings_on(plans: Sequence[Plan]) -> list[str]:
    """Ask before the passes run."""
    topics = (_noted, _graph_changes, _idle_options, _attention, _overruled_flags, _formats)
    return list(dict.fromkeys(sentence for topic in topics for sentence in topic(plans)))


def _noted(plans: Sequence[Plan]) -> Iterator[str]:
    """Notes that differ only in their subjects make one sentence."""
    subjects: dict[tuple[str, tuple[str, ...]], list[str]] = defaultdict(list)
    for note in (note for plan in plans for note in plan.notes):
        subjects[note.kind, note.details] += note.subjects
    for (kind, details), names in subjects.items():
        yield _SENTENCES[kind].format(*details, subjects=some(list(dict.fromkeys(names))))


def _graph_changes(plans: Sequence[Plan]) -> Iterator[str]:
    changed = [plan for plan in plans if plan.changes_model]
    if not changed:
        is_quantized = any(is_quantized_op(node) for plan in plans for node in plan.model.nodes())
        cause = " that is not already quantized" if is_quantized else ""
        yield f"there is nothing to quantize{cause}: the model is copied as it is"
    elif count := sum(len(duplicate_nodes(plan.model)) for plan in changed):
        yield f"renamed {count} nodes that had the name of another"


def _idle_options(plans: Sequence[Plan]) -> Iterator[str]:
    settings = plans[0].settings
    rounds = any(plan.edges for plan in plans)
    has_weights = any(plan.jobs for plan in plans)
    has_matrices = any(plan.matrix_jobs for plan in plans)
    for_activations = [flag(name) for name in settings.given if name in ACTIVATION_OPTIONS]
    if for_activations and not rounds:
        yield (
            f"{some(for_activations)} had no effect: no activation site is selected. "
            "Try --sites weights,linear_in"
        )
    for_weights = [flag(name) for name in WEIGHT_OPTIONS if name in settings.flags]
    if for_weights and rounds and not has_weights:
        yield f"{some(for_weights)} had no effect: no weight is quantized"
    elif has_weights and not has_matrices:
        idle = [name for name in for_weights if name != "--method"]
        if idle:
            yield f"{some(idle)} had no effect: the only weights are filters, which are 8-bit"
    if settings.integer_convolutions and not any(plan.integer_ops for plan in plans):
        yield "--filters int8 had no effect: no selected Conv would run faster in 8 bits"
    if "calibration" in settings.given and not any(plan.needs_data for plan in plans):
        yield "--calibration had no effect: no weight uses the gptq method"
    if "tokenizer" in settings.flags and not settings.calibration:
        yield "--tokenizer had no effect: it is for the text of --calibration"
    if settings.compute and has_matrices and not settings.target.HAS_MATMUL:
        yield (
            f"--compute has no effect with --target {settings.target.NAME}: "
            "the runtime decides how to multiply"
        )


def _attention(plans: Sequence[Plan]) -> Iterator[str]:
    cache, wants_gqa = plans[0].settings.cache, plans[0].settings.attention == "gqa"
    fused = [each for plan in plans for each in plan.attention.fused]
    left = [each for plan in plans for each in _unfused_self_attention(plan)]
    if wants_gqa and any("mask" in each.feeds for each in fused):
        yield (
            "GroupQueryAttention counts the mask's ones: "
            "pad a batch on the right, never on the left"
        )
    if wants_gqa and not (fused or left):
        yield "--attention gqa had no effect: the model has no attention but GroupQueryAttention"
    if left and (cache or wants_gqa):
        asked = f"--cache {cache}" if cache else "--attention gqa"
        yield (
            f"{asked} had no effect on {len(left)} of the attentions. "
            f"In layer {left[0].layer}, {left[0].reason}"
        )


def _unfused_self_attention(plan: Plan) -> list[LeftAttention]:
    """Cross-attention has no cache that grows, so the options for attention are not about it."""
    with_cross = {site.layer for site in plan.sites if site.cross}
    done = with_cross.intersection(each.layer for each in plan.attention.fused if not each.is_cross)
    return [each for each in plan.attention.left if each.layer not in done]


def _overruled_flags(plans: Sequence[Plan]) -> Iterator[str]:
    settings = plans[0].settings
    picked = {site: own for plan in plans for site, own in plan.picked.items()}
    weight_sites = [site for plan in plans for job in plan.matrix_jobs for site in job.sites]
    rounded_sites = [site for plan in plans for site in plan.rounded_sites]
    for names, sites in ((WEIGHT_OPTIONS, weight_sites), (ACTIVATION_OPTIONS, rounded_sites)):
        for name in sorted(settings.flags.intersection(names)):
            given = settings.given[name]
            if sites and all(picked.get(site, {}).get(name, given) != given for site in sites):
                yield f"{flag(name)} had no effect: the recipe's rules set {name} for every site"


def _formats(plans: Sequence[Plan]) -> Iterator[str]:
    target = plans[0].settings.target
    formats = [job.format for plan in plans for job in plan.matrix_jobs]
    for bits, stored in sorted({(format.bits, target.packing(format).bits) for format in formats}):
        if stored != bits:
            yield (
                f"--target {target.NAME} has no {bits}-bit weights, so they are stored in {stored} "
                f"bits. Asking for {stored} bits gives the same size, and loses less"
            )
    hidden = [f"{site.label} (in {site.hidden})" for plan in plans for site in plan.hidden_sites]
    if hidden:
        yield f"not rounded, because they are inside fused ops: {some(hidden, most=3)}"
    if any(each.format.stochastic for plan in plans for each in plan.rounded_sites.values()):
        yield "stochastic rounding has no function body: the model needs onnxq's op library"
    yield from filter(None, (format.caution for format in formats))
