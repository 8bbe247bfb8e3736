"""Find attention: a fused op, or softmax(Q·Kᵀ)·V spelled out, and the projections around it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from onnxq.tagging.branch import Branch
from onnxq.tagging.flow import (
    ATTENTION,
    BILINEAR,
    LINEAR,
    PART,
    Flow,
    Op,
    Value,
    linear_behind,
)
from onnxq.tagging.steps import after_bias, everywhere, only

_MAX_SCORE_OPS = 200


@dataclass
class AttentionOps:
    """Found from op types alone, to name sites. analysis/attention proves what it computes."""

    op: Op  # gives the context
    query: Value | None
    key: Value | None
    value: Value | None
    inner: list[Op]  # the ops that turn queries and keys into weights
    scores: Op | None = None  # their MatMul, if it is spelled out


def find_attention_ops(flow: Flow) -> Iterator[AttentionOps]:
    for op in flow.of_kind(ATTENTION, BILINEAR):
        if op.kind == ATTENTION:
            yield AttentionOps(op, op.operand(0), op.operand(1), op.operand(2), [op])
        elif attention := _spelled_out(op):
            yield attention


def find_attention(flow: Flow, attentions: list[AttentionOps]) -> list[Branch]:
    readers = defaultdict(list)
    for linear in flow.of_kind(LINEAR):
        for reader in linear.inputs:
            readers[_before_gather(reader.value.root)].append(linear)
    return [_branch(attention, readers[attention.op.outputs[0]]) for attention in attentions]


def _before_gather(root: Value) -> Value:
    """Attention within windows ends in a Gather, which puts the tokens back in their order."""
    part = root.made_by(PART)
    return part.inputs[0].value.root if part and part.node.op == "Gather" else root


def _spelled_out(mix: Op) -> AttentionOps | None:
    for reader in mix.inputs:
        sources = list(reader.value.sources or ())
        softmax = sources[0].made_by("Softmax") if len(sources) == 1 else None
        if not softmax:
            continue
        # Relative positions add MatMuls that have a projection on one side only.
        matmuls = [op for s in softmax.inputs[0].value.sources or () if (op := s.made_by(BILINEAR))]
        full = [op for op in matmuls if all(r.value.sources != frozenset() for r in op.inputs)]
        candidates = [op for op in full if len(op.inputs) == 2] or matmuls
        if len(candidates) != 1:
            continue
        scores = candidates[0]
        inner = _ops_between(scores, reader.value)
        slot = _query_slot(scores, softmax, inner, probabilities_first=reader.slot == 0)
        query, key = (None, None) if slot is None else map(scores.operand, (slot, 1 - slot))
        return AttentionOps(
            mix, query, key, mix.operand(1 - reader.slot), [*matmuls, *inner], scores
        )
    return None


def _ops_between(scores: Op, probabilities: Value) -> list[Op]:
    ops: dict[Op, None] = {}
    pending = [probabilities]
    while pending and len(ops) < _MAX_SCORE_OPS:
        op = pending.pop().op
        if op and op is not scores and op not in ops:
            ops[op] = None
            for reader in op.inputs:
                sources = reader.value.sources or ()
                if any(source.op is scores or source.made_by("Softmax") for source in sources):
                    pending.append(reader.value)
    return list(ops)


def _query_slot(scores: Op, softmax: Op, inner: list[Op], probabilities_first: bool) -> int | None:
    """Keys run along the axis that the softmax normalizes. None if that axis is in doubt."""
    if any(op.kind == "Transpose" for op in inner):
        return None
    if scores.node.op != "Einsum":
        # P·V sums over the scores' columns, which are the second operand's; V·P over their rows.
        return 0 if probabilities_first else 1
    operands, _, result = scores.node.attrs.get("equation", "").replace(" ", "").partition("->")
    axis = softmax.node.attrs.get("axis", -1)
    if not -len(result) <= axis < len(result) or ("." in result and axis != -1):
        return None
    lacking = [slot for slot, term in enumerate(operands.split(",")) if result[axis] not in term]
    return lacking[0] if len(lacking) == 1 else None


def _linears(operand: Value | None) -> set[Op | None]:
    return {linear_behind(source) for source in operand.sources or ()} if operand else set()


def _projection(operand: Value | None) -> Op | None:
    """The one linear that an operand comes from."""
    linears = _linears(operand)
    return linears.pop() if len(linears) == 1 else None


def _cut(operand: Value | None) -> Value | None:
    """The one part of a fused projection that an operand comes from."""
    sources = list(operand.sources or ()) if operand else []
    return sources[0] if len(sources) == 1 and sources[0].made_by(PART) else None


def _branch(attention: AttentionOps, context_readers: list[Op]) -> Branch:
    operands = {"q": attention.query, "k": attention.key, "v": attention.value}
    linears = {role: _projection(operand) for role, operand in operands.items()}
    branch = Branch("attn", attention.op, attention.query or attention.value)

    cuts = {role: cut for role, operand in operands.items() if (cut := _cut(operand))}
    if linears["q"] and len(set(linears.values())) == 1 and len(set(cuts.values())) == 3:
        branch.linears["attn_qkv"] = linears["q"]
    feeds = Counter(op for operand in operands.values() for op in _linears(operand))
    alone = {role: linear for role, linear in linears.items() if linear and feeds[linear] == 1}
    branch.linears |= {f"attn_{role}": linear for role, linear in alone.items()}
    for role, linear in linears.items():
        if role in alone:
            branch.places[f"attn_{role}_out"] = everywhere(after_bias(alone[role].outputs[0]))
        elif linear and role in cuts and list(cuts.values()).count(cuts[role]) == 1:
            branch.places[f"attn_{role}_out"] = everywhere(after_bias(cuts[role]))

    readers = {role: op.inputs[0] for role, op in linears.items() if op and op.inputs}
    if "q" in readers:
        stream = readers["q"].value.root
        branch.entries = list(dict.fromkeys(r for r in readers.values() if r.value.root is stream))
        is_cached = attention.key is None or attention.key.sources == frozenset()
        branch.cross = is_cached or ("k" in readers and readers["k"] not in branch.entries)
        branch.is_self = "k" in readers and not branch.cross
    branch.name_inputs("attn_qkv_sum", {f"attn_{role}_in": op for role, op in alone.items()})

    if len(context_readers) == 1:
        branch.exit = branch.linears["attn_proj"] = context_readers[0]
        branch.places["attn_proj_in"] = only(branch.exit.inputs[0])
    return branch
