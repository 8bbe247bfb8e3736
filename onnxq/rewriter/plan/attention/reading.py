"""Put the parts of one attention together as the op's form and inputs."""

import numpy as np

from onnxq.graph import Node, Tensor
from onnxq.graph.constants import ancestors
from onnxq.graph.ir import producer
from onnxq.graph.matrices import FLOAT_TYPES
from onnxq.rewriter.plan.attention.arms import KEY, QUERY, VALUE, Arm, Arms, find_context
from onnxq.rewriter.plan.attention.cores import Core, read_core
from onnxq.rewriter.plan.attention.data import Feed, FusedAttention, Slot, Unproved
from onnxq.rewriter.plan.attention.masks import Masks
from onnxq.rewriter.plan.attention.moves import is_dead_end
from onnxq.rewriter.plan.attention.probes import Bench, Probe
from onnxq.rewriter.targets.attention import OPSET, AttentionForm
from onnxq.rewriter.targets.attention.form import LARGEST_HEAD
from onnxq.tagging import Attention

_ROLES = ("query", "key", "value")
_BOOL = np.dtype(bool)


def read_attention(bench: Bench, masks: Masks, found: Attention, op: str) -> FusedAttention:
    """Raises Unproved. For GroupQueryAttention, RoPE and the heads' norms stay in the graph."""
    if bench.model.opset < OPSET:
        raise Unproved(f"the model's opset is under {OPSET}")
    if not (found.is_self or bench.inputs.has_one_length):
        raise Unproved("its keys may be other tokens than its queries")
    core = read_core(bench, found.node, found.scores)
    context = find_context(bench, core)
    if context.dtype not in FLOAT_TYPES:
        raise Unproved(f"its type is {context.dtype}")
    if context.size > LARGEST_HEAD:
        raise Unproved(f"its heads are wider than {LARGEST_HEAD}")
    arms = Arms(bench, core, context)
    feeds, results = dict(core.feeds), [(producer(context.tensor), 0)]
    if len(core.operands) == 1:
        feeds["query"], proved, scale = Feed(core.operands[0]), [], 1.0
        kv_heads = found.node.attrs["kv_num_heads"]
        results += _own_presents(core)
    else:
        starts, scale = _behind_cache(arms, feeds, results)
        proved = _prove(arms, starts, "past_key" in feeds, is_ours=op == "Attention")
        fed = proved[:1] if proved[QUERY].packed else proved
        feeds |= {role: arm.feed for role, arm in zip(_ROLES, fed, strict=False)}
        scale, kv_heads = scale * proved[QUERY].scale * proved[KEY].scale, proved[KEY].heads
    past = feeds["past_key"].source.tensor if "past_key" in feeds else None
    if past and core.causal and "past_key" not in core.feeds:
        raise Unproved("it is causal from the first slot, not from the first new token")
    if past and any(bench.pair[0].type(t).dtype != context.dtype for t in _pasts(feeds)):
        raise Unproved("its cache has another type than its queries")

    visibility = masks.read(core, context, past)
    if visibility.mask:
        feeds["mask"] = visibility.mask
    rope = proved[QUERY].rope if proved else None
    feeds |= rope.feeds if rope else {}
    norms = {role: arm.norm for role, arm in zip(_ROLES, proved, strict=False) if arm.norm}
    own_cos = core.feeds.get("cos")
    own_size = 2 * bench.pair[0].shape(own_cos.source.tensor)[-1] if own_cos else 0
    form = AttentionForm(
        heads=context.heads,
        kv_heads=kv_heads,
        head_size=context.size,
        scale=float(np.float32(core.scale * scale)),
        causal=visibility.causal,
        window=visibility.window,
        softcap=float(np.float32(core.softcap)),
        interleaved=rope.interleaved if rope else core.interleaved,
        epsilon=next((norm.epsilon for norm in norms.values()), None),
        rotary_size=rope.size if rope else own_size,
        per_token=bool(rope) and "positions" not in feeds,
    )
    gains = {
        f"{role}_gain": np.broadcast_to(norm.gain, context.size).astype(np.float32)
        for role, norm in norms.items()
    }
    bias = [
        term._replace(feed=bench.as_type(term.feed, context.dtype if term.use == "add" else _BOOL))
        for term in visibility.bias
    ]
    fused = FusedAttention(
        found.layer, found.node, op, form, context.dtype, feeds, gains, bias, results, context.steps
    )
    _check_replaceable(bench, fused, [*core.nodes, *context.nodes])
    return fused


def _pasts(feeds: dict[str, Feed]) -> list[Tensor]:
    return [feeds[name].source.tensor for name in ("past_key", "past_value")]


def _own_presents(core: Core) -> list[tuple[Node, int]]:
    (node,) = core.nodes
    presents = [(node, index) for index, t in enumerate(node.outputs[:3]) if index and t.name]
    has_past = "past_key" in core.feeds
    is_read = any(t.outputs or t.is_output for t in node.outputs[1:3])
    if has_past != ("past_value" in core.feeds) or (len(presents) != 2 if has_past else is_read):
        raise Unproved("it has a past or a present, but not both")
    return presents if has_past else []


def _behind_cache(
    arms: Arms, feeds: dict[str, Feed], results: list[tuple[Node, int]]
) -> tuple[list[Arm], float]:
    """Where each arm's new tokens start, and any scale on the cached keys. Notes the cache."""
    core, starts = arms.core, [arms.start(role) for role in (QUERY, KEY, VALUE)]
    if len(core.nodes) == 1:
        results += _own_presents(core)
    if "past_key" in feeds:
        return starts, 1.0
    key, value = arms.through_cache(KEY), arms.through_cache(VALUE)
    if not key or not value:
        return starts, 1.0
    for role, (_, join) in ((KEY, key), (VALUE, value)):
        feeds[f"past_{_ROLES[role]}"] = Feed(Slot(join, 0))
        results.append((join, 0))
        starts[role] = Arm(Slot(join, 1), join.inputs[1], _merge_batch)
    if any(join.outputs[0] in arms.bench.changed for _, join in (key, value)):
        raise Unproved("its cache is rounded")
    return starts, key[0].scale


def _merge_batch(heads: np.ndarray, _: Probe) -> np.ndarray:
    return heads.reshape(-1, *heads.shape[2:])


def _prove(arms: Arms, starts: list[Arm], cached: bool, is_ours: bool) -> list[Arm]:
    """The three arms. What the query and the key do not have alike stays in the graph."""
    ways = [
        arms.way_back(
            start,
            role,
            may_scale=role == QUERY or (role == KEY and not cached),
            rope=is_ours and "cos" not in arms.core.feeds,
            norm=is_ours,
        )
        for role, start in enumerate(starts)
    ]
    for keeps in (
        lambda arm: True,
        lambda arm: not arm.norm,
        lambda arm: not (arm.norm or arm.rope),
    ):
        for packed in (True, False):
            options = ([arm for arm in way if keeps(arm)] for way in ways)
            found = [arms.earliest(way, role, packed) for role, way in enumerate(options)]
            proved = [arm for arm in found if arm]
            if len(proved) == 3 and _fit_together(arms, proved, cached):
                return proved
    raise Unproved("its keys are other tokens than its queries, or its heads differ in size")


def _fit_together(arms: Arms, proved: list[Arm], cached: bool) -> bool:
    query, key, value = proved
    if query.packed:
        nodes = {node for arm in proved for node in (*arm.nodes, arm.source.node)}
        is_one = query.source.tensor is key.source.tensor is value.source.tensor
        if not is_one or not arms.bench.is_read_alike(query.source.tensor, nodes):
            return False
    if cached and any(arm.heads != _cached_heads(arms, arm) for arm in (key, value)):
        return False
    is_same_rope = (
        query.rope.is_like(key.rope) if query.rope and key.rope else query.rope is key.rope
    )
    epsilons = {arm.norm.epsilon for arm in (query, key) if arm.norm}
    return key.heads == value.heads and is_same_rope and len(epsilons) <= 1


def _cached_heads(arms: Arms, arm: Arm) -> int:
    """The cache holds the heads as they reach it, even if they were repeated before."""
    probe = arms.bench.pair[0]
    return len(arm.stack(probe.noise(arm.end), probe)) // arms.context.rows(probe)[0]


def _outlasts(bench: Bench, node: Node) -> bool:
    """Whether a node does more than work out a shape for another."""
    return is_dead_end(node) or any(tensor in bench.data for tensor in node.outputs)


def _check_replaceable(bench: Bench, fused: FusedAttention, nodes: list[Node]) -> None:
    """The old nodes must be left unread, and the op must not need its own results."""
    results = [node.outputs[index] for node, index in fused.results]
    if any(node.graph is not fused.node.graph for node, _ in fused.results):
        raise Unproved("it is spread over several graphs")
    for term in fused.bias:
        if results[1:] and not set(results).isdisjoint(ancestors(term.feed.source.tensor)):
            raise Unproved("its mask, which could not be read, depends on its own cache")
    pending = [t for node in nodes for t in node.outputs if t not in results]
    seen = set(nodes)
    while pending:
        tensor = pending.pop()
        readers = [node for node in tensor.outputs if node not in seen]
        if tensor.is_output or any(_outlasts(bench, node) for node in readers):
            raise Unproved(f"'{tensor.name}' inside it is read elsewhere")
        seen.update(readers)
        pending += [output for node in readers for output in node.outputs]
