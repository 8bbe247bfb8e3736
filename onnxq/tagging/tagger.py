"""Put the recognizers together, and turn what they find into Sites."""

import gc
from collections import defaultdict
from collections.abc import Iterator, Sequence

from onnxq.graph import Model, Weight, find_filter_uses
from onnxq.graph.ops import CONVOLUTIONS
from onnxq.graph.rectifiers import rectified
from onnxq.tagging.attention import AttentionOps, find_attention, find_attention_ops
from onnxq.tagging.branch import Branch
from onnxq.tagging.ends import find_embeddings, find_heads
from onnxq.tagging.experts import each_expert, find_routers
from onnxq.tagging.flow import LOOKUP, Op, Value
from onnxq.tagging.layers import number_layers
from onnxq.tagging.lowering import build_flow
from onnxq.tagging.mlp import find_mlps
from onnxq.tagging.overrides import apply_overrides
from onnxq.tagging.residual import name_residual
from onnxq.tagging.selectors import site_order
from onnxq.tagging.site import Attention, Edge, Site, operator_site, whole_edge
from onnxq.tagging.steps import Place, is_view_of, only, towards
from onnxq.tagging.table import OPERATORS, TABLE

# The names that can mean a linear's input. `linear_in` takes the first that does.
_INPUT_NAMES = (
    *("attn_qkv_sum", "attn_k_in", "attn_v_in", "attn_q_in", "attn_proj_in"),
    *("mlp_act_sum", "mlp_act_gate", "mlp_act_up", "mul_act_out", "mlp_act_out"),
)


def tag(model: Model, weights: Sequence[Weight]) -> list[Site]:
    """Every site of a model, in order. `weights` is what `find_weights` gives for it."""
    return survey(model, weights)[0]


def survey(model: Model, weights: Sequence[Weight]) -> tuple[list[Site], list[Attention]]:
    """The sites, and every attention."""
    # All that is made here stays alive to the end, so the collector's sweeps only cost time.
    collecting = gc.isenabled()
    gc.disable()
    try:
        return _survey(model, weights)
    finally:
        if collecting:
            gc.enable()


def _survey(model: Model, weights: Sequence[Weight]) -> tuple[list[Site], list[Attention]]:
    flow = build_flow(model, weights)
    attentions = list(find_attention_ops(flow))
    branches = _without_conflicts([*find_attention(flow, attentions), *find_mlps(flow)])
    layers = number_layers(flow, branches)

    sites: list[Site] = []
    norms: set[Value] = set()
    named: set[Op] = set()
    for branch in branches:
        name_residual(branch, norms)
        sites += _sites_of(branch, named)

    tables = find_embeddings(flow, {op for attention in attentions for op in attention.inner})
    sites += [_weight_site("embed", None, op) for op in tables]
    rest = [op for op in flow.ops if op.use and op.kind != LOOKUP and op not in named]
    routers = find_routers(flow, rest)
    rest = [op for op in rest if op not in routers]
    heads = find_heads(flow, rest, tables, layers)
    for op in rest:
        name, layer = ("lm_head", None) if op in heads else ("other", layers.around(op))
        sites.append(_weight_site(name, layer, op))
    layer_of = {site.node: site.layer for site in sites if site.use}
    for op, experts in routers.items():
        layer = layer_of.get(experts.node) if experts else layers.around(op)
        sites.append(_weight_site("router", layer, op))
    sites = [each for site in sites for each in each_expert(site)]
    for op in flow.ops:
        if op.node.op == "EmbedLayerNormalization":
            sites.append(Site("embed", None, "embedding", op.node, hidden=op.node.op))
    by_op = {branch.main_op: branch for branch in branches}
    named_attentions = [_attention(attention, by_op.get(attention.op)) for attention in attentions]
    sites = [*apply_overrides(model, flow, layers, sites), *_filter_sites(model)]
    return sorted(sites, key=site_order), named_attentions


def _filter_sites(model: Model) -> Iterator[Site]:
    for use in find_filter_uses(model):
        recurrent = "rnn_input" if use.slot == 1 else "rnn_hidden"
        name = "conv" if use.node.op in CONVOLUTIONS else recurrent
        yield Site(name, None, "filter", use.node, use)
        if use.node.is_op("Conv") and not model.constants.is_constant(use.input):
            output = rectified(use.node, model.constants).output
            yield Site("conv_in", None, "activation", edges=(Edge(use.input, ((use.node, 0),)),))
            yield Site("conv_out", None, "activation", edges=(whole_edge(output),))


def _attention(attention: AttentionOps, branch: Branch | None) -> Attention:
    scores = attention.scores.node if attention.scores else None
    if branch is None:
        return Attention(None, attention.op.node, scores, is_self=False)
    return Attention(branch.layer, attention.op.node, scores, branch.is_self)


def _without_conflicts(branches: list[Branch]) -> list[Branch]:
    """A linear that seems to have two roles shows that both readings are in doubt."""
    roles = defaultdict(set)
    for branch in branches:
        for name, linear in branch.linears.items():
            roles[linear].add(name)
    return [b for b in branches if all(len(roles[linear]) == 1 for linear in b.linears.values())]


def _sites_of(branch: Branch, named: set[Op]) -> list[Site]:
    layer, cross = branch.layer, branch.cross
    found = {
        name: _activation_site(name, layer, place, cross) for name, place in branch.places.items()
    }
    for name, op in branch.operators.items():
        found[name] = operator_site(name, op.node, [found[member] for member in OPERATORS[name]])
    for name, linear in branch.linears.items():
        if linear not in named:  # later layers may reuse one's keys and values
            named.add(linear)
            feeds = (n for n in _INPUT_NAMES if n in found and _feeds(branch.places[n], linear))
            found[name] = _weight_site(name, layer, linear, found.get(next(feeds, "")), cross)
    return list(found.values())


def _feeds(place: Place, linear: Op) -> bool:
    return any(
        is_view_of(reader.value, place.value)
        and set(towards(place.value, reader).readers) <= set(place.readers)
        for reader in linear.inputs
    )


def _weight_site(
    name: str, layer: int | None, op: Op, feed: Site | None = None, cross: bool = False
) -> Site:
    if not feed and op.inputs and op.kind != LOOKUP:
        feed = _activation_site("linear_in", layer, only(op.inputs[0]), cross)
    return Site(name, layer, TABLE[name][0], op.node, op.use, cross=cross, input=feed)


def _activation_site(name: str, layer: int | None, place: Place, cross: bool) -> Site:
    tensor = place.value.tensor
    fused = [reader.op.node for reader in place.readers if reader.inside]
    if tensor is None or fused:
        node = fused[0] if fused else place.value.op and place.value.op.node
        return Site(name, layer, "activation", hidden=node.op if node else "", cross=cross)
    readers = tuple((reader.op.node, reader.slot) for reader in place.readers)
    edge = Edge(tensor, readers, graph_output=place.whole and tensor.is_output)
    return Site(name, layer, "activation", edges=(edge,), cross=cross)
