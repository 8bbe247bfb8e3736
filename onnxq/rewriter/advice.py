"""What the summary tells a user about a plan: where it is slow, and what to try instead."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any

from onnxq.errors import some
from onnxq.graph import Linear
from onnxq.model.interface import Interface
from onnxq.rewriter.plan import Plan, WeightJob
from onnxq.rewriter.plan.encoders import has_float_bodies, is_encoder
from onnxq.rewriter.plan.formats import is_table
from onnxq.rewriter.plan.records import needs_matrix
from onnxq.rewriter.targets.ort import is_expanded

_LEAST_SHARE = 0.25


def slow_paths(plan: Plan) -> Iterator[str]:
    """A sentence for each choice that is known to be no faster than float on a CPU."""
    jobs = plan.matrix_jobs
    if plan.settings.target.HAS_MATMUL:
        yield from _slow_products(plan, [job for job in jobs if _is_product(job)])
        if opaque := [job for job in jobs if any(map(needs_matrix, job.uses))]:
            yield (
                f"The nodes of {_names(opaque)} need a float matrix, which is rebuilt on every "
                "run. That is slower than float; --exclude leaves them as they are."
            )
    elif tables := [job for job in jobs if is_table(job)]:
        yield (
            f"ONNX Runtime dequantizes all of {_names(tables)} on every run, which is slower than "
            "float. Use another --target there."
        )
    if plan.edges:
        yield "Rounded activations show what rounding loses. On a CPU they only add time."


def _slow_products(plan: Plan, products: list[WeightJob]) -> Iterator[str]:
    needs_library = plan.settings.target.HAS_OWN_OPS
    runtime = "Without onnxq's library, ONNX Runtime" if needs_library else "ONNX Runtime"
    in_float = [job for job in products if job.compute == "float"]
    if in_float:
        yield (
            f"Float compute in {_names(in_float)} can be slower than the float model, for more "
            "than a few tokens at a time. --compute int8 is faster, but rounds activations."
        )
    if has_float_bodies(plan):
        yield (
            f"{runtime} expands an encoder's linears as it loads, to the float model's speed and "
            "memory. --target ort is faster there."
        )
        return
    if expanded := [job for job in in_float if is_expanded(job.format.bits, job.compute)]:
        yield (
            f"{runtime} has no kernel for float compute over 4 bits. It expands {_names(expanded)} "
            "as it loads, to the float model's speed and memory."
        )
    in_blocks = [job for job in products if job.compute == "int8" and not job.format.bounds_pairs]
    wide = [job for job in in_blocks if not job.format.packing.common.shares_bytes]
    if _weighs_much([job for job in wide if not is_table(job)], [plan]):
        yield (
            f"{runtime} multiplies weights of over 4 bits as 8-bit ones. For many tokens at a "
            "time, that is slower than float on a processor with only AVX2."
        )
    elif in_blocks and is_encoder(plan):
        yield f"{runtime} may run an encoder's long inputs no faster than the float model."
    if any(job.format.bounds_pairs for job in products):
        yield "ONNX Runtime's integer MatMul is for CPUs. For a GPU, give --bits 8 or --bits 4."


def advice(plans: Sequence[Plan], check: Mapping[str, Any]) -> Iterator[str]:
    """What to try next, of the things that apply to this model. `check` is the summary's entry."""
    settings, matrices = plans[0].settings, [job for plan in plans for job in plan.matrix_jobs]
    rounds = any(plan.edges or plan.integer_ops for plan in plans)
    if check.get("meets_floor") is False and not (
        settings.chooses_widths or check["limits"] or rounds
    ):
        yield (
            f"That is under the floor for its kind, {check['kind']}. With no recipe and no option "
            "for the weights' format, onnxq chooses widths that meet it."
        )
    linears = [job for job in matrices if not is_table(job) and not job.ready]
    can_gain = any(job.format.method != "gptq" and not job.format.is_fine for job in linears)
    if can_gain and _weighs_much(linears, plans):
        interface = Interface(plans[0].model.proto.graph)
        writes = check.get("kind") == "language model" and interface.decodes_with_state
        own = ", or --calibration self" if writes else ""
        yield f"To lose less in the same size, add --calibration with data of your own{own}."
    has_cache = any("past_key" in each.feeds for plan in plans for each in plan.attention.fused)
    if has_cache and {str(use.dtype) for job in matrices for use in job.uses} == {"float32"}:
        yield (
            "For a GPU, start from float16 (onnxq export --dtype float16): activations and the "
            "KV cache then take half the memory and bandwidth that they do in float32."
        )


def _weighs_much(jobs: Sequence[WeightJob], plans: Sequence[Plan]) -> bool:
    """Whether these are a real part of a model, and not, say, the last layer after its Convs."""
    filters = (job for plan in plans for job in plan.jobs if job.is_filter)
    own, others = (sum(job.weight.n * job.weight.k for job in part) for part in (jobs, filters))
    return own > others * _LEAST_SHARE


def _is_product(job: WeightJob) -> bool:
    """Experts have ops of their own."""
    return any(isinstance(u, Linear) and not (u.routed or needs_matrix(u)) for u in job.uses)


def _names(jobs: list[WeightJob]) -> str:
    return some(list(dict.fromkeys(site.name for job in jobs for site in job.sites)), most=4)
