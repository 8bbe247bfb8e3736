"""The op's query, key, value and cache: the three arms, as far as they agree with each other."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from onnxq.analysis.attention.form import PASTS
from onnxq.analysis.attention.qkv_paths import KEY, QUERY, VALUE, Arm, Arms
from onnxq.analysis.attention.records import Feed, Slot, Unproved
from onnxq.analysis.attention.rope import Rope
from onnxq.analysis.attention.scores import Core
from onnxq.analysis.norms import Norm
from onnxq.analysis.probes import Probe
from onnxq.graph import Node

_ROLES = ("query", "key", "value")
# How far back the arms may start, from the most that the op can take in to the least.
_REACHES: tuple[Callable[[Arm], bool], ...] = (
    lambda arm: True,
    lambda arm: not arm.norm,
    lambda arm: not (arm.norm or arm.rope),
)


@dataclass
class Tokens:
    feeds: dict[str, Feed]
    presents: list[tuple[Node, int]]
    kv_heads: int = 0
    scale: float = 1.0  # on the query and the key together
    rope: Rope | None = None
    norms: dict[str, Norm] = field(default_factory=dict)  # by role


def read_tokens(arms: Arms, with_rope_and_norms: bool) -> Tokens:
    core = arms.core
    tokens = Tokens(dict(core.feeds), _own_presents(core))
    if len(core.operands) == 1:  # packed, as the op takes them too
        tokens.feeds["query"] = Feed(core.operands[0])
        tokens.kv_heads = core.nodes[0].attrs["kv_num_heads"]
        return tokens
    starts = [arms.start(role) for role in (QUERY, KEY, VALUE)]
    if not tokens.presents:
        _pass_the_cache(arms, starts, tokens)
    is_cached = bool(tokens.presents)
    ways = [
        arms.way_back(
            start,
            role,
            may_scale=role == QUERY or (role == KEY and not is_cached),
            rope=with_rope_and_norms and "cos" not in core.feeds,
            norm=with_rope_and_norms,
        )
        for role, start in enumerate(starts)
    ]
    query, key, value = _agreeing(arms, ways, is_cached)
    named = dict(zip(_ROLES, (query, key, value), strict=True))
    tokens.feeds |= {role: named[role].feed for role in (_ROLES[:1] if query.packed else _ROLES)}
    tokens.feeds |= query.rope.feeds if query.rope else {}
    tokens.kv_heads, tokens.rope = key.heads, query.rope
    tokens.scale *= query.scale * key.scale
    tokens.norms = {role: arm.norm for role, arm in named.items() if arm.norm}
    return tokens


def _own_presents(core: Core) -> list[tuple[Node, int]]:
    node = core.nodes[0]
    presents = [(node, index) for index, t in enumerate(node.outputs[:3]) if index and t.name]
    pasts = core.feeds.keys() & PASTS
    if len(pasts) == len(presents) == 2:
        return presents
    if pasts or any(tensor.outputs or tensor.is_output for tensor in node.outputs[1:3]):
        raise Unproved("it has a past or a present, but not both")
    return []


def _pass_the_cache(arms: Arms, starts: list[Arm], tokens: Tokens) -> None:
    """If a Concat appends the keys and the values to a past, start their arms before it."""
    key, value = arms.through_cache(KEY), arms.through_cache(VALUE)
    if not key or not value:
        return
    if arms.core.causal:
        raise Unproved("it is causal from the first slot, not from the first new token")
    for role, (arm, join) in ((KEY, key), (VALUE, value)):
        if join.outputs[0] in arms.bench.changed:
            raise Unproved("its cache is rounded")
        tokens.feeds[f"past_{_ROLES[role]}"] = Feed(arms.past_of(join))
        tokens.presents.append((join, 0))
        tokens.scale *= arm.scale
        starts[role] = Arm(Slot(join, 1), join.inputs[1], _merge_batch)


def _merge_batch(heads: np.ndarray, _: Probe) -> np.ndarray:
    return heads.reshape(-1, *heads.shape[2:])


def _agreeing(arms: Arms, ways: list[list[Arm]], is_cached: bool) -> list[Arm]:
    """What the query and the key do not have alike stays in the graph."""
    for is_in_reach in _REACHES:
        shortened = [list(filter(is_in_reach, way)) for way in ways]
        for packed in (True, False):
            found = (arms.earliest(way, role, packed) for role, way in enumerate(shortened))
            proved = list(filter(None, found))
            if len(proved) == len(ways) and _fit_together(arms, proved, is_cached):
                return proved
    raise Unproved("its keys are other tokens than its queries, or its heads differ in size")


def _fit_together(arms: Arms, proved: list[Arm], is_cached: bool) -> bool:
    query, key, value = proved
    if query.packed:
        nodes = {node for arm in proved for node in (*arm.nodes, arm.source.node)}
        is_one = query.source.tensor is key.source.tensor is value.source.tensor
        if not is_one or not arms.bench.is_read_alike(query.source.tensor, nodes):
            return False
    if is_cached and any(arm.heads != _cached_heads(arms, arm) for arm in (key, value)):
        return False
    if (query.rope or key.rope) and not (query.rope and key.rope and query.rope.is_like(key.rope)):
        return False
    epsilons = {arm.norm.epsilon for arm in (query, key) if arm.norm}
    return key.heads == value.heads and len(epsilons) <= 1


def _cached_heads(arms: Arms, arm: Arm) -> int:
    """The cache holds the heads as they reach it, even if they were repeated before."""
    probe = arms.bench.pair[0]
    return len(arm.stack(probe.noise(arm.end), probe)) // arms.context.rows(probe)[0]
