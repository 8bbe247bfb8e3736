"""Find attention: a fused op, or softmax(Q·Kᵀ)·V spelled out, and the projections around it."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass

from onnxq.tagging.branch import Branch
from onnxq.tagging.flow import (
    ATTENTION,
    BILINEAR,
    PART,
    PRODUCT,
    Flow,
    Op,
    Value,
    product_behind,
)
from onnxq.tagging.steps import after_bias, everywhere, only

_MAX_SCORE_OPS = 200


@dataclass
class Core:
    op: Op  # gives the context
    query: Value | None
    key: Value | None
    value: Value | None
    inner: list[Op]  # the ops that turn queries and keys into weights
    scores: Op | None = None  # their product, if it is spelled out


def find_cores(flow: Flow) -> Iterator[Core]:
    for op in flow.of_kind(ATTENTION, BILINEAR):
        if op.kind == ATTENTION:
            yield Core(op, op.operand(0), op.operand(1), op.operand(2), [op])
        elif core := _spelled_out(op):
            yield core


def find_attention(flow: Flow, cores: list[Core]) -> list[Branch]:
    readers = defaultdict(list)
    for product in flow.of_kind(PRODUCT):
        for reader in product.inputs:
            readers[reader.value.root].append(product)
    return [_branch(core, readers[core.op.outputs[0]]) for core in cores]


def _spelled_out(mix: Op) -> Core | None:
    for reader in mix.inputs:
        sources = list(reader.value.sources or ())
        softmax = sources[0].made_by("Softmax") if len(sources) == 1 else None
        if not softmax:
            continue
        # Relative positions add products that have a projection on one side only.
        products = [
            op for s in softmax.inputs[0].value.sources or () if (op := s.made_by(BILINEAR))
        ]
        full = [op for op in products if all(r.value.sources != frozenset() for r in op.inputs)]
        candidates = [op for op in full if len(op.inputs) == 2] or products
        if len(candidates) != 1:
            continue
        scores = candidates[0]
        inner = _ops_between(scores, reader.value)
        slot = _query_slot(scores, softmax, inner, probabilities_first=reader.slot == 0)
        query, key = (None, None) if slot is None else map(scores.operand, (slot, 1 - slot))
        return Core(mix, query, key, mix.operand(1 - reader.slot), [*products, *inner], scores)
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


def _products(operand: Value | None) -> set[Op | None]:
    return {product_behind(source) for source in operand.sources or ()} if operand else set()


def _projection(operand: Value | None) -> Op | None:
    """The one product that an operand comes from."""
    products = _products(operand)
    return products.pop() if len(products) == 1 else None


def _cut(operand: Value | None) -> Value | None:
    """The one part of a fused projection that an operand comes from."""
    sources = list(operand.sources or ()) if operand else []
    return sources[0] if len(sources) == 1 and sources[0].made_by(PART) else None


def _branch(core: Core, context_readers: list[Op]) -> Branch:
    operands = {"q": core.query, "k": core.key, "v": core.value}
    products = {role: _projection(operand) for role, operand in operands.items()}
    branch = Branch("attn", core.op, core.query or core.value)

    cuts = {role: cut for role, operand in operands.items() if (cut := _cut(operand))}
    if products["q"] and len(set(products.values())) == 1 and len(set(cuts.values())) == 3:
        branch.linears["attn_qkv"] = products["q"]
    feeds = Counter(op for operand in operands.values() for op in _products(operand))
    alone = {role: product for role, product in products.items() if product and feeds[product] == 1}
    branch.linears |= {f"attn_{role}": product for role, product in alone.items()}
    for role, product in products.items():
        if role in alone:
            branch.places[f"attn_{role}_out"] = everywhere(after_bias(alone[role].outputs[0]))
        elif product and role in cuts and list(cuts.values()).count(cuts[role]) == 1:
            branch.places[f"attn_{role}_out"] = everywhere(after_bias(cuts[role]))

    readers = {role: op.inputs[0] for role, op in products.items() if op and op.inputs}
    if "q" in readers:
        stream = readers["q"].value.root
        branch.entries = list(dict.fromkeys(r for r in readers.values() if r.value.root is stream))
        is_cached = core.key is None or core.key.sources == frozenset()
        branch.cross = is_cached or ("k" in readers and readers["k"] not in branch.entries)
        branch.is_self = "k" in readers and not branch.cross
    branch.name_inputs("attn_qkv_sum", {f"attn_{role}_in": op for role, op in alone.items()})

    if len(context_readers) == 1:
        branch.exit = branch.linears["attn_proj"] = context_readers[0]
        branch.places["attn_proj_in"] = only(branch.exit.inputs[0])
    return branch
