"""Put the parts of one attention together as the op's form and inputs."""

import numpy as np

from onnxq.analysis.attention.form import LARGEST_HEAD, OPSET, PASTS, AttentionForm
from onnxq.analysis.attention.layout_ops import is_dead_end
from onnxq.analysis.attention.masks import Masks, Visibility
from onnxq.analysis.attention.qkv import Qkv, may_be_cross, read_cross_qkv, read_qkv
from onnxq.analysis.attention.qkv_paths import Context, QkvPaths, find_context
from onnxq.analysis.attention.records import CROSS, OURS, FusedAttention
from onnxq.analysis.attention.rope import Ropes
from onnxq.analysis.attention.scores import Sdpa, read_sdpa
from onnxq.analysis.probes import Prober
from onnxq.analysis.unproved import Unproved
from onnxq.graph import Node
from onnxq.graph.constants import ancestors
from onnxq.graph.evaluator import FLOAT_TYPES
from onnxq.tagging import Attention


def read_attention(
    prober: Prober, masks: Masks, ropes: Ropes, found: Attention, op: str
) -> FusedAttention:
    """Raises Unproved. For GroupQueryAttention, RoPE and the heads' norms stay in the graph.

    Where OURS is asked for, keys that are other tokens than the queries give CROSS.
    """
    if prober.model.opset < OPSET:
        raise Unproved(f"the model's opset is under {OPSET}")
    sdpa = read_sdpa(prober, found.node, found.scores)
    context = find_context(prober, sdpa)
    if context.dtype not in FLOAT_TYPES:
        raise Unproved(f"its type is {context.dtype}")
    if context.size > LARGEST_HEAD:
        raise Unproved(f"its heads are wider than {LARGEST_HEAD}")
    if sdpa.sink_rows not in (None, (context.batch, context.heads)):
        raise Unproved("its sinks are not one column for each head")
    paths = QkvPaths(prober, ropes, sdpa, context)
    try:
        qkv, visibility = _read_self(paths, masks, op)
    except Unproved:
        if op != OURS or found.is_self or not may_be_cross(paths):
            raise
        qkv = read_cross_qkv(QkvPaths(prober, ropes, sdpa, context, cross=True))
        op, visibility = CROSS, masks.read_cross(sdpa, context)
    fused = FusedAttention(
        layer=found.layer,
        node=found.node,
        op=op,
        form=_form(prober, sdpa, context, qkv, visibility),
        dtype=context.dtype,
        feeds=qkv.feeds | ({"mask": visibility.mask} if visibility.mask else {}),
        gains={
            f"{role}_gain": np.broadcast_to(norm.gain, context.size).astype(np.float32)
            for role, norm in qkv.norms.items()
        },
        bias=visibility.bias,
        results=[(context.tensor.inputs[0], 0), *qkv.presents],
        result_conversions=context.conversions,
        sinks=sdpa.sinks,
    )
    _check_replaceable(prober, fused, [*sdpa.nodes, *context.nodes])
    return fused


def _read_self(paths: QkvPaths, masks: Masks, op: str) -> tuple[Qkv, Visibility]:
    prober, context = paths.prober, paths.context
    qkv = read_qkv(paths, with_rope_and_norms=op == OURS)
    pasts = [qkv.feeds[name].source.tensor for name in PASTS if qkv.presents]
    if any(prober.pair[0].type(past).dtype != context.dtype for past in pasts):
        raise Unproved("its cache has another type than its queries")
    return qkv, masks.read(paths.sdpa, context, pasts[0] if pasts else None)


def _form(
    prober: Prober, sdpa: Sdpa, context: Context, qkv: Qkv, visibility: Visibility
) -> AttentionForm:
    rope, own_cos = qkv.rope, sdpa.feeds.get("cos")
    own_size = 2 * prober.pair[0].shape(own_cos.source.tensor)[-1] if own_cos else 0
    return AttentionForm(
        heads=context.heads,
        kv_heads=qkv.kv_heads,
        head_size=context.size,
        scale=float(np.float32(sdpa.scale * qkv.scale)),
        causal=visibility.causal,
        window=visibility.window,
        softcap=float(np.float32(sdpa.softcap)),
        interleaved=rope.interleaved if rope else sdpa.interleaved,
        epsilon=next((norm.epsilon for norm in qkv.norms.values()), None),
        rotary_size=rope.size if rope else own_size,
        per_token=rope is not None and "positions" not in rope.feeds,
    )


def _outlasts(prober: Prober, node: Node) -> bool:
    """Whether a node does more than work out a shape for another."""
    return is_dead_end(node) or any(tensor in prober.activations for tensor in node.outputs)


def _check_replaceable(prober: Prober, fused: FusedAttention, nodes: list[Node]) -> None:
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
        if tensor.is_output or any(_outlasts(prober, node) for node in readers):
            raise Unproved(f"'{tensor.name}' inside it is read elsewhere")
        seen.update(readers)
        pending += [output for node in readers for output in node.outputs]
