"""Plan the filters: each gets 8 bits, to be expanded or computed with, or a reason to stay."""

import math
from collections.abc import Container, Sequence
from dataclasses import dataclass, replace

import numpy as np

from onnxq.graph import Filter, Model, Node, Tensor, Weight
from onnxq.graph.constants import stored_proto
from onnxq.graph.matrices import MIN_ELEMENTS
from onnxq.quant import WeightFormat
from onnxq.rewriter.plan.convolutions import integer_format, why_not_integer
from onnxq.rewriter.plan.formats import NO_SMALLER, TOO_SMALL, job_bytes
from onnxq.rewriter.plan.records import WeightJob
from onnxq.rewriter.settings import Settings
from onnxq.tagging import Site

FILTER_OPSET = 7  # for a Mul that broadcasts
_LEAST_BLOCK = 32
_FILTER_BANK_TAPS = 64


@dataclass(frozen=True)
class FilterFormat(WeightFormat):
    """No kernel reads these blocks, so their length is one that divides a row without padding."""

    def block_length(self, n: int, k: int) -> int:
        return next((size for size in range(_LEAST_BLOCK, k) if k % size == 0), k)

    def __str__(self) -> str:
        return f"{self.bits}-bit, expanded at load"


def plan_filters(
    model: Model,
    sites: Sequence[Site],
    picked: Container[Site],
    excluded: set[Site],
    settings: Settings,
    others: Sequence[WeightJob],
) -> tuple[list[WeightJob], dict[Weight, str]]:
    """The jobs, and the skipped filters with their reasons. `others` are the matrices' jobs."""
    method = "rtn" if settings.method == "rtn" else "search"
    format = FilterFormat(bits=8, symmetric=True, method=method)
    site_of = {site.use: site for site in sites if site.kind == "filter" and site.use}
    replaced = {(use.node, use.slot) for use, site in site_of.items() if site in picked}
    replaced.update((use.node, use.slot) for job in others for use in job.uses)
    wants_integers = settings.integer_convolutions and not settings.is_control
    jobs, skipped = [], {}
    for weight in dict.fromkeys(use.weight for use in site_of):
        own_sites = [site_of[use] for use in weight.uses]
        job = WeightJob(weight, weight.uses, own_sites, format, "float", pinned=True)
        is_integer = wants_integers and own_sites[0].name == "conv"
        if weight.reason:
            skipped[weight] = weight.reason
        elif weight.n * weight.k < (1 if is_integer else MIN_ELEMENTS):
            skipped[weight] = TOO_SMALL
        elif excluded.intersection(own_sites):
            skipped[weight] = "excluded"
        elif not any(site in picked for site in own_sites):
            skipped[weight] = f"not selected: --sites lacks '{own_sites[0].tags[0]}'"
        elif _is_filter_bank(job):
            skipped[weight] = "a filter bank such as an STFT, whose quiet bands 8 bits would drown"
        elif is_integer:
            assert isinstance(weight, Filter)
            if reason := why_not_integer(model, weight):
                skipped[weight] = reason
            else:
                own_format = integer_format(job.uses[0].node, weight, settings)
                jobs.append(replace(job, format=own_format, compute="int8"))
        elif _stays_in_file(model, weight, replaced):
            skipped[weight] = "also read in float, so a quantized copy would only add bytes"
        elif job_bytes(job, format, settings.target, np.dtype(np.float16)) >= weight.stored_bytes:
            skipped[weight] = NO_SMALLER
        else:
            jobs.append(job)
    return jobs, skipped


def _is_filter_bank(job: WeightJob) -> bool:
    """Whether a convolution with long kernels splits one signal into bands, or joins them again."""
    weight, node = job.weight, job.uses[0].node
    assert isinstance(weight, Filter)
    if job.sites[0].name != "conv" or node.attrs.get("group", 1) != 1:
        return False
    signals = weight.shape[0 if weight.transposed else 1]
    return signals == 1 and max(weight.shape[2:]) >= _FILTER_BANK_TAPS


def _stays_in_file(model: Model, weight: Weight, replaced: Container[tuple[Node, int]]) -> bool:
    """Whether anything but the replaced operands needs the values that a filter is made from."""
    sources = model.constants.sources(weight.root)
    pending = [tensor for tensor in sources if _elements(tensor) >= MIN_ELEMENTS]
    for tensor in pending:
        if tensor.is_output:
            return True
        for node in (node for node in tensor.outputs if not node.is_op("Shape", "Size")):
            slots = (slot for slot, operand in enumerate(node.inputs) if operand is tensor)
            if all(map(model.constants.is_constant, node.outputs)):
                pending += [output for output in node.outputs if output not in pending]
            elif any((node, slot) not in replaced for slot in slots):
                return True
    return False


def _elements(source: Tensor) -> int:
    proto = stored_proto(source)
    return math.prod(proto.dims) if proto else 0
