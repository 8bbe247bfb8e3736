"""Plan the weights: a format for each, or the reason that it stays as it is."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Linear, Lookup, Model, Node, Use, Weight
from onnxq.graph.matrices import MIN_ELEMENTS
from onnxq.quant import WeightFormat
from onnxq.quant.weight import row_chunks
from onnxq.rewriter.plan.outliers import has_outlier_gains
from onnxq.rewriter.plan.records import Note, Plan, ReadyWeight, WeightJob
from onnxq.rewriter.plan.selection import Picked, is_weight_site
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.targets import Target, integer
from onnxq.rewriter.targets.blocks import kernel_block
from onnxq.tagging import Site

TOO_SMALL = f"under {MIN_ELEMENTS:,} elements"
NO_SMALLER = "would not get smaller"
_MASKED = -9_984  # BERT's -10,000, as bfloat16 holds it
_MASK_MARGIN = 8  # a table of weights, however large, is not so one-sided
TABLE_SITES = ("lm_head", "embed")


def plan_weights(
    model: Model,
    weights: Sequence[Weight],
    sites: Sequence[Site],
    picked: Picked,
    excluded: set[Site],
    settings: Settings,
    ready: Mapping[str, ReadyWeight],
) -> tuple[list[WeightJob], dict[Weight, str], list[Note]]:
    """The jobs, the skipped weights with their reasons, and notes."""
    site_of = {site.node: site for site in sites if is_weight_site(site) and site.node}
    jobs, skipped, notes = [], {}, []
    for weight in weights:
        given = ready.get(weight.name)
        uses = [
            u for u in weight.uses if u.node in site_of and (given or site_of[u.node] in picked)
        ]
        reason = weight.reason or (None if given else _why_not(weight, uses, site_of, excluded))
        if reason:
            skipped[weight] = reason
            continue
        own_sites = [site_of[use.node] for use in uses]
        options = [picked.get(site, {}) for site in own_sites]
        if not given and not any(options) and any(site.name == "router" for site in own_sites):
            skipped[weight] = "a router among experts, where a slip changes the choice"
            continue
        formats = [
            settings.weight_format(own, table=site.name in TABLE_SITES)
            for site, own in zip(own_sites, options, strict=True)
        ]
        # The weight is stored once, so sites that a rule names decide for all that share it.
        ruled = [format for format, own in zip(formats, options, strict=True) if own] or formats
        format = max(ruled, key=lambda f: (f.bits, -f.block_length(weight.n, weight.k)))
        if len(set(ruled)) > 1:
            labels = tuple(dict.fromkeys(site.label for site in own_sites))
            notes.append(Note("shared_weight", labels, (weight.name, str(format))))
        computes = {own["compute"] for own in options if "compute" in own}
        heads = (use for use, site in zip(uses, own_sites, strict=True) if site.name == "lm_head")
        suitable = "float" if any(has_outlier_gains(model, head) for head in heads) else "int8"
        compute = min(computes, default=settings.compute or suitable)  # float wins
        pinned = any(own.keys() & {"bits", "block_size"} for own in options)
        job = WeightJob(weight, uses, own_sites, format, compute, given, pinned)
        if given:
            _take_ready_format(job, given)
        elif job_bytes(job, format, settings.target, np.dtype(np.float16)) >= weight.stored_bytes:
            skipped[weight] = NO_SMALLER
            continue
        elif _is_integer_matmul(job, model, settings.target):
            job.format = replace(format, bounds_pairs=True)
        jobs.append(job)
    missed = set(ready).difference(job.weight.name for job in jobs)
    if missed:
        raise InputError(f"the graph has no product that can take the weight '{min(missed)}'")
    return jobs, skipped, notes


def has_integer_matmul(model: Model, target: Target) -> bool:
    """Whether linears are ONNX Runtime's own ops, and may be those of targets/integer.py."""
    return target.HAS_MATMUL and not target.HAS_OWN_OPS and model.opset >= integer.OPSET


def _is_integer_matmul(job: WeightJob, model: Model, target: Target) -> bool:
    format = job.format
    is_per_channel = format.is_fine and format.symmetric and format.block_size == "channel"
    return (
        has_integer_matmul(model, target)
        and is_per_channel
        and format.clip_percentile is None
        and job.compute == "int8"
        and job.weight.k <= integer.LONGEST_ROW
        and any(isinstance(use, Linear) for use in job.uses)
        and all(use.dtype == np.float32 and not use.routed for use in job.uses)
    )


def is_table(job: WeightJob) -> bool:
    """Whether it is the head or an embedding."""
    return any(site.name in TABLE_SITES for site in job.sites)


def has_fast_odd_widths(plans: Sequence[Plan]) -> bool:
    """Only our CPU kernels are fast at 2, 3, 5 and 6 bits, and float16 is meant for a GPU."""
    uses = (use for plan in plans for job in plan.matrix_jobs for use in job.uses)
    return plans[0].settings.target.HAS_OWN_OPS and all(use.dtype == np.float32 for use in uses)


def _why_not(
    weight: Weight, uses: list[Use], site_of: dict[Node, Site], excluded: set[Site]
) -> str | None:
    sites = [site_of[use.node] for use in weight.uses if use.node in site_of]
    if weight.n * weight.k < MIN_ELEMENTS:
        return TOO_SMALL
    if not sites:
        return "a table that is not an embedding"
    if not uses:
        return "excluded" if excluded.intersection(sites) else "not selected"
    if len(uses) < len(weight.uses) and all(isinstance(use, Lookup) for use in uses):
        return "tied to a site that stays float, so a quantized copy would only add bytes"
    if all(isinstance(use, Lookup) for use in uses) and _is_mask(weight):
        return "a mask table, with -inf or a stand-in for it"
    return None


def _is_mask(weight: Weight) -> bool:
    """A mask's stand-in for minus infinity would wipe out the other values of its block."""
    values, low, high = weight.values(), np.float32(0), np.float32(0)
    for rows in row_chunks(weight.n, weight.k):
        chunk = values[rows].astype(np.float32)
        low, high = np.minimum(low, chunk.min()), np.maximum(high, chunk.max())
    return bool(low <= _MASKED and high < -low / _MASK_MARGIN)


def _take_ready_format(job: WeightJob, given: ReadyWeight) -> None:
    k = job.weight.k
    block = "channel" if given.block_size >= k else kernel_block(given.block_size, k)
    job.format = WeightFormat(given.bits, block, given.symmetric)
    if given.order is not None and not job.direct:
        raise InputError(f"the inputs of '{job.weight.name}' cannot be put in activation order")


def job_bytes(job: WeightJob, format: WeightFormat, target: Target, scale_type: np.dtype) -> int:
    """The size of a weight's codes, scales and zeros in the file."""
    n, k = job.weight.n, job.weight.k
    length = format.block_length(n, k)
    if job.integer:
        return n * k + n * 5  # a float32 scale and a zero point for each channel
    if job.expanded:
        return n * k + n * k // length * scale_type.itemsize
    dtype = np.dtype(np.float32) if job.uses[0].dtype is None else job.uses[0].dtype
    size, scale_type = target.grid(length, k, scale_type, dtype)
    packing, kernel_blocks = target.packing(format), -(-k // size)
    codes = packing.byte_count(kernel_blocks * size)
    blocks = -(-k // length)
    # A row's one zero point is repeated until it fills whole bytes.
    zero_count = blocks if blocks > 1 else min(packing.period, kernel_blocks)
    zeros = 0 if format.symmetric else packing.byte_count(zero_count)
    grid_rows = 1 if format.block_size == "tensor" else n
    return n * codes + grid_rows * (blocks * scale_type.itemsize + zeros)
