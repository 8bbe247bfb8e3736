"""Why a comparison fails whatever its limits: nothing was measured that could break one."""

import filecmp

from onnxq.comparison.figures import Figures
from onnxq.errors import some, warn
from onnxq.graph import Model
from onnxq.model.bundle import Bundle


def missing_evidence(figures: Figures, reference: Bundle | None, candidate: Bundle) -> list[str]:
    """The reason, if the figures say nothing about quantization. Lesser doubts are warnings."""
    differences = figures.differences.values()
    if all(each.expected == each.actual == 0 for each in differences):
        return ["nothing was measured: the outputs are empty, all zeros or all padding"]
    if reference is None:
        return []
    roles = reference.graphs.keys() & candidate.graphs.keys()
    if all(_is_same_graph(reference.graphs[role], candidate.graphs[role]) for role in roles):
        return ["both sides are the same model: name the quantized one as the candidate"]
    lost = [name for name, is_paired in figures.paired.items() if not is_paired]
    if lost and lost[0] == next(iter(figures.paired)):
        return [f"the candidate lacks the reference's first output, '{lost[0]}'"]
    if lost:
        warn(f"the candidate has no output named {some(lost)}")
    metadata = candidate.entry.proto.metadata_props
    is_rewritten = any(entry.key == "onnxq.version" for entry in metadata)
    if not is_rewritten and all(each.error == 0 for each in differences):
        warn("the two models agree to the last bit: is the candidate quantized?")
    return []


def _is_same_graph(reference: Model, candidate: Model) -> bool:
    """One proto, one file by any name, or a copy of it."""
    if not reference.files or len(reference.files) != len(candidate.files):
        return reference.proto is candidate.proto
    pairs = zip(reference.files, candidate.files, strict=True)
    return all(a.samefile(b) or filecmp.cmp(a, b, shallow=False) for a, b in pairs)
