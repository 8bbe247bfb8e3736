"""What the summary tells a user about a plan: where it is slow, and what to try instead."""

from collections.abc import Iterator

from onnxq.errors import some
from onnxq.graph import Linear
from onnxq.quant import WeightFormat
from onnxq.rewriter.plan import Plan, WeightJob
from onnxq.rewriter.plan.formats import TABLE_SITES
from onnxq.rewriter.plan.records import needs_matrix
from onnxq.rewriter.targets.ort import is_expanded

_ENCODER_BITS = 6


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
    elif tables := [job for job in jobs if _is_table(job)]:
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
    if expanded := [j for j in in_float if is_expanded(j.format.packing.common.bits, j.compute)]:
        yield (
            f"{runtime} has no kernel for float compute over 4 bits. It expands {_names(expanded)} "
            "as it loads, to the float model's speed and memory."
        )
    wide = [job for job in products if not job.format.packing.common.shares_bytes]
    if any(job.compute == "int8" and not _is_table(job) for job in wide):
        yield (
            f"{runtime} multiplies weights of over 4 bits as 8-bit ones. For many tokens at a "
            "time, that is slower than float on a processor with only AVX2."
        )
    elif len(in_float) < len(products) and _is_encoder(plan):
        yield f"{runtime} may run an encoder's long inputs no faster than the float model."


def encoder_advice(plan: Plan) -> str | None:
    """Unless the user chose the width, the one that suits an encoder."""
    settings, linears = plan.settings, [job for job in plan.matrix_jobs if not _is_table(job)]
    is_chosen = settings.given.keys() & {"bits", "max_size"} or any(
        job.pinned or job.ready for job in linears
    )
    if is_chosen or not linears or not _is_encoder(plan):
        return None
    bits = settings.target.packing(WeightFormat(_ENCODER_BITS)).bits
    return f"An encoder is sensitive to 4 bits: --bits {bits} loses far less."


def _is_encoder(plan: Plan) -> bool:
    names = {site.name for site in plan.sites}
    if any(site.cross for site in plan.sites):
        return False
    if fused := plan.attention.fused:
        return not any(each.form.causal or "past_key" in each.feeds for each in fused)
    return "attn_proj" in names and "lm_head" not in names


def _is_product(job: WeightJob) -> bool:
    """Experts have ops of their own."""
    return any(isinstance(u, Linear) and not (u.routed or needs_matrix(u)) for u in job.uses)


def _is_table(job: WeightJob) -> bool:
    return any(site.name in TABLE_SITES for site in job.sites)


def _names(jobs: list[WeightJob]) -> str:
    return some(list(dict.fromkeys(site.name for job in jobs for site in job.sites)), most=4)
