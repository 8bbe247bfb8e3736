"""Tie a branch to the residual stream: where it forks off, its norm, and where it is added back."""

from dataclasses import dataclass

from onnxq.tagging.branch import Branch
from onnxq.tagging.flow import Reader, Value, common_ancestor
from onnxq.tagging.steps import (
    NormSpan,
    everywhere,
    is_only_viewed,
    norm_after,
    norm_between,
    only,
    towards,
)


@dataclass
class Skip:
    fork: Value  # the last value that both the skip and the branch come from
    skip: Reader  # where the skip is added
    result: Reader  # where the branch is added: to the skip, or to a parallel branch


def find_skip(branch: Branch) -> Skip | None:
    start = branch.input
    if not start or not branch.exit:
        return None
    for result in _additions(branch.exit.outputs[0]):
        for skip in _other_terms(result):
            if fork := common_ancestor([start, skip.value]):
                return Skip(fork, skip, result)
    return None


def _additions(root: Value) -> list[Reader]:
    return [reader for reader in root.joins if reader.op.kind == "Add"]


def _other_terms(term: Reader) -> list[Reader]:
    """The rest of a sum. A parallel block's has three terms, which are added in any order."""
    beside = [reader for reader in term.op.inputs if reader is not term]
    earlier = [op for reader in beside if (op := reader.value.root.made_by("Add"))]
    later = _additions(term.op.outputs[0])
    return [
        *beside,
        *(reader for op in earlier for reader in op.inputs),
        *(reader for use in later for reader in use.op.inputs if reader is not use),
    ]


def name_residual(branch: Branch, claimed: set[Value]) -> None:
    """Name the `re_`, `ln_` and `add_` places. A norm in `claimed` is already another branch's."""
    start, kind = branch.input, branch.kind
    if not start:
        return
    skip = find_skip(branch)
    norm = norm_between(skip.fork if skip else start.root, start)
    if skip:
        # With a parallel branch added first, the skip reaches this Add inside that sum.
        add = skip.result.op
        is_summed = skip.skip.op.position < add.position
        term = next(r for r in add.inputs if r is not skip.result) if is_summed else skip.skip
        branch.operators[f"add_{kind}"] = add
        branch.places |= {
            f"re_{kind}_out_re": towards(skip.fork, skip.skip),
            f"re_{kind}_out_fx": towards(skip.fork, *branch.entries),
            f"add_{kind}_in_re": only(term),
            f"add_{kind}_in_fx": only(skip.result),
        }
        norm = norm or _trailing_norm(skip)
    elif norm and not _is_forked(norm):
        norm = None  # it may well end the previous block, or lie between two projections
    if norm and norm.output not in claimed:
        claimed.add(norm.output)
        branch.operators[f"ln_{kind}"] = norm.op
        branch.places[f"ln_{kind}_in"] = norm.input
        # An output that is only reshaped for the projections is one edge with their input.
        output = start if is_only_viewed(norm.output, start) else norm.output
        branch.places[f"ln_{kind}_out"] = everywhere(output)


def has_norm(branch: Branch, skip: Skip) -> bool:
    before = branch.input and norm_between(skip.fork, branch.input)
    return bool(before or _trailing_norm(skip))


def _is_forked(norm: NormSpan) -> bool:
    return len(norm.input.readers) < len(norm.input.value.readers)


def _trailing_norm(skip: Skip) -> NormSpan | None:
    """With no norm before it, a branch has one on its result (OLMo 2) or on the sum (BERT)."""
    result = skip.result
    return norm_between(result.value.root, result.value) or norm_after(result.op.outputs[0])
