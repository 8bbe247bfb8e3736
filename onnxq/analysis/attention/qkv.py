"""The query, key and value paths, their KV cache, and the RoPE and head norms that they share."""

from collections.abc import Callable
from dataclasses import dataclass, field

import numpy as np

from onnxq.analysis.attention.form import PASTS
from onnxq.analysis.attention.qkv_paths import KEY, QUERY, VALUE, QkvPath, QkvPaths
from onnxq.analysis.attention.records import Feed, NodeInput
from onnxq.analysis.attention.rope import Rope
from onnxq.analysis.attention.scores import Sdpa
from onnxq.analysis.norms import Norm
from onnxq.analysis.probes import Probe
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node

_ROLES = ("query", "key", "value")
# What the op may take in, from most to least: norms and RoPE, RoPE alone, or neither.
_EXTENTS: tuple[Callable[[QkvPath], bool], ...] = (
    lambda path: True,
    lambda path: not path.norm,
    lambda path: not (path.norm or path.rope),
)


@dataclass
class Qkv:
    feeds: dict[str, Feed]
    presents: list[tuple[Node, int]]
    kv_heads: int = 0
    scale: float = 1.0  # on the query and the key together
    rope: Rope | None = None
    norms: dict[str, Norm] = field(default_factory=dict)  # by role


def read_qkv(paths: QkvPaths, with_rope_and_norms: bool) -> Qkv:
    sdpa = paths.sdpa
    qkv = Qkv(dict(sdpa.feeds), _own_presents(sdpa))
    if len(sdpa.operands) == 1:  # packed, as the op takes them too
        qkv.feeds["query"] = Feed(sdpa.operands[0])
        qkv.kv_heads = sdpa.nodes[0].attrs["kv_num_heads"]
        return qkv
    starts = [paths.start(role) for role in (QUERY, KEY, VALUE)]
    if not qkv.presents:
        _take_cache(paths, starts, qkv)
    is_cached = bool(qkv.presents)
    ways = [
        paths.trace_back(
            start,
            role,
            may_scale=role == QUERY or (role == KEY and not is_cached),
            rope=with_rope_and_norms and "cos" not in sdpa.feeds,
            norm=with_rope_and_norms,
        )
        for role, start in enumerate(starts)
    ]
    query, key, value = _longest_paths(paths, ways, is_cached)
    named = dict(zip(_ROLES, (query, key, value), strict=True))
    qkv.feeds |= {role: named[role].feed for role in (_ROLES[:1] if query.packed else _ROLES)}
    qkv.feeds |= query.rope.feeds if query.rope else {}
    qkv.kv_heads, qkv.rope = key.heads, query.rope
    qkv.scale *= query.scale * key.scale
    qkv.norms = {role: path.norm for role, path in named.items() if path.norm}
    return qkv


def read_cross_qkv(paths: QkvPaths) -> Qkv:
    """Any RoPE and norms stay in the graph, since the op has none."""
    ways = [
        paths.trace_back(paths.start(role), role, may_scale=role != VALUE)
        for role in (QUERY, KEY, VALUE)
    ]
    query = paths.earliest(ways[QUERY], QUERY, packed=False)
    key, value = (paths.earliest_by_head(ways[role], role) for role in (KEY, VALUE))
    if not (query and key and value) or key.heads != value.heads:
        raise Unproved(
            "its keys and values are not heads like its queries', for each row of the batch"
        )
    feeds = {"query": query.feed, "key": key.feed, "value": value.feed}
    return Qkv(feeds, [], key.heads, query.scale * key.scale)


def may_be_cross(paths: QkvPaths) -> bool:
    """Whether it has nothing that only self-attention's op takes: causality, a cache or sinks."""
    sdpa = paths.sdpa
    if sdpa.causal or sdpa.feeds or sdpa.sinks is not None or _own_presents(sdpa):
        return False
    return not paths.through_cache(KEY)


def _own_presents(sdpa: Sdpa) -> list[tuple[Node, int]]:
    node = sdpa.nodes[0]
    presents = [(node, index) for index, t in enumerate(node.outputs[:3]) if index and t.name]
    pasts = sdpa.feeds.keys() & PASTS
    if len(pasts) == len(presents) == 2:
        return presents
    if pasts or any(tensor.outputs or tensor.is_output for tensor in node.outputs[1:3]):
        raise Unproved("it has a past or a present, but not both")
    return []


def _take_cache(paths: QkvPaths, starts: list[QkvPath], qkv: Qkv) -> None:
    """If a Concat appends the keys and the values to a past, start their paths before it."""
    key, value = paths.through_cache(KEY), paths.through_cache(VALUE)
    if not key or not value:
        return
    if paths.sdpa.causal:
        raise Unproved("it is causal from the first slot, not from the first new token")
    for role, (path, join) in ((KEY, key), (VALUE, value)):
        if join.outputs[0] in paths.prober.changed:
            raise Unproved("its cache is rounded")
        qkv.feeds[f"past_{_ROLES[role]}"] = Feed(paths.past_of(join))
        qkv.presents.append((join, 0))
        qkv.scale *= path.scale
        starts[role] = QkvPath(NodeInput(join, 1), join.inputs[1], _merge_batch)


def _merge_batch(heads: np.ndarray, _: Probe) -> np.ndarray:
    return heads.reshape(-1, *heads.shape[2:])


def _longest_paths(paths: QkvPaths, ways: list[list[QkvPath]], is_cached: bool) -> list[QkvPath]:
    """The longest three paths that one op can replace. RoPE must be the same on query and key."""
    for is_within in _EXTENTS:
        shortened = [list(filter(is_within, way)) for way in ways]
        for packed in (True, False):
            found = (paths.earliest(way, role, packed) for role, way in enumerate(shortened))
            proved = list(filter(None, found))
            if len(proved) == len(ways) and _fit_together(paths, proved, is_cached):
                return proved
    raise Unproved("its keys are other tokens than its queries, or its heads differ in size")


def _fit_together(paths: QkvPaths, proved: list[QkvPath], is_cached: bool) -> bool:
    query, key, value = proved
    if query.packed:
        nodes = {node for path in proved for node in (*path.nodes, path.source.node)}
        is_one = query.source.tensor is key.source.tensor is value.source.tensor
        if not is_one or not paths.prober.is_read_alike(query.source.tensor, nodes):
            return False
    if is_cached and any(path.heads != _cached_heads(paths, path) for path in (key, value)):
        return False
    if (query.rope or key.rope) and not (query.rope and key.rope and query.rope.is_like(key.rope)):
        return False
    epsilons = {path.norm.epsilon for path in (query, key) if path.norm}
    return key.heads == value.heads and len(epsilons) <= 1


def _cached_heads(paths: QkvPaths, path: QkvPath) -> int:
    """The cache holds the heads as they reach it, even if they were repeated before."""
    probe = paths.prober.pair[0]
    return len(path.view(probe.noise(path.end), probe)) // paths.context.rows(probe)[0]
