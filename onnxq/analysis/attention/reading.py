"""Put the parts of one attention together as the op's form and inputs."""

import numpy as np

from onnxq.analysis.attention.form import LARGEST_HEAD, OPSET, PASTS, AttentionForm
from onnxq.analysis.attention.layout_ops import is_dead_end
from onnxq.analysis.attention.masks import Masks, Visibility
from onnxq.analysis.attention.qkv import Tokens, read_tokens
from onnxq.analysis.attention.qkv_paths import Arms, Context, find_context
from onnxq.analysis.attention.records import OURS, FusedAttention, Term, Unproved
from onnxq.analysis.attention.scores import Core, read_core
from onnxq.analysis.probes import Prober
from onnxq.graph import Node
from onnxq.graph.constants import ancestors
from onnxq.graph.matrices import FLOAT_TYPES
from onnxq.tagging import Attention


def read_attention(bench: Prober, masks: Masks, found: Attention, op: str) -> FusedAttention:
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
    tokens = read_tokens(Arms(bench, core, context), with_rope_and_norms=op == OURS)
    pasts = [tokens.feeds[name].source.tensor for name in PASTS if tokens.presents]
    if any(bench.pair[0].type(past).dtype != context.dtype for past in pasts):
        raise Unproved("its cache has another type than its queries")
    visibility = masks.read(core, context, pasts[0] if pasts else None)
    fused = FusedAttention(
        layer=found.layer,
        node=found.node,
        op=op,
        form=_form(bench, core, context, tokens, visibility),
        dtype=context.dtype,
        feeds=tokens.feeds | ({"mask": visibility.mask} if visibility.mask else {}),
        gains={
            f"{role}_gain": np.broadcast_to(norm.gain, context.size).astype(np.float32)
            for role, norm in tokens.norms.items()
        },
        bias=[_typed(bench, term, context.dtype) for term in visibility.bias],
        results=[(context.tensor.inputs[0], 0), *tokens.presents],
        result_steps=context.steps,
    )
    _check_replaceable(bench, fused, [*core.nodes, *context.nodes])
    return fused


def _form(
    bench: Prober, core: Core, context: Context, tokens: Tokens, visibility: Visibility
) -> AttentionForm:
    rope, own_cos = tokens.rope, core.feeds.get("cos")
    own_size = 2 * bench.pair[0].shape(own_cos.source.tensor)[-1] if own_cos else 0
    return AttentionForm(
        heads=context.heads,
        kv_heads=tokens.kv_heads,
        head_size=context.size,
        scale=float(np.float32(core.scale * tokens.scale)),
        causal=visibility.causal,
        window=visibility.window,
        softcap=float(np.float32(core.softcap)),
        interleaved=rope.interleaved if rope else core.interleaved,
        epsilon=next((norm.epsilon for norm in tokens.norms.values()), None),
        rotary_size=rope.size if rope else own_size,
        per_token=rope is not None and "positions" not in rope.feeds,
    )


def _typed(bench: Prober, term: Term, dtype: np.dtype) -> Term:
    wanted = dtype if term.use == "add" else np.dtype(bool)
    return term._replace(feed=bench.as_type(term.feed, wanted))


def _outlasts(bench: Prober, node: Node) -> bool:
    """Whether a node does more than work out a shape for another."""
    return is_dead_end(node) or any(tensor in bench.data for tensor in node.outputs)


def _check_replaceable(bench: Prober, fused: FusedAttention, nodes: list[Node]) -> None:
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
