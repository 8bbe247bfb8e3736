"""Sites that a model names itself, in a node's `onnxq.site` metadata."""

from dataclasses import replace

from onnxq.errors import InputError, suggestion, warn
from onnxq.graph import Linear, Model, Node, Use
from onnxq.tagging.flow import Flow, Op
from onnxq.tagging.layers import Layers
from onnxq.tagging.site import Edge, Site, operator_site, whole_edge
from onnxq.tagging.table import OPERATORS, TABLE

KEY = "onnxq.site"

# These names mark a node's first or second data input. The rest mark its output.
_FIRST_INPUT = ("_in", "_in1", "_in_re", "mlp_act_gate", "mlp_act_up")
_SECOND_INPUT = ("_in2", "_in_fx")


def apply_overrides(model: Model, flow: Flow, layers: Layers, sites: list[Site]) -> list[Site]:
    """Rename the weights of marked nodes, and put marked edges in place of their namesakes."""
    marked: dict[Node, list[Op]] = {}
    for op in flow.ops:
        if KEY in op.node.metadata:
            marked.setdefault(op.node, []).append(op)
    for node in model.nodes():
        if KEY in node.metadata and node not in marked:
            warn(f"node '{node.name}' has {KEY} metadata but reads no data, so it is ignored")
    if not marked:
        return sites

    tagged = {site.node: site for site in sites if site.use}
    found: list[Site] = []
    for node, ops in marked.items():
        for entry in node.metadata[KEY].split(","):
            name, layer = _parse(node, entry.strip())
            if layer is None and name not in ("embed", "lm_head"):
                layer = tagged[node].layer if node in tagged else layers.nearest(ops[-1], name)
            if TABLE[name][0] in ("linear", "embedding"):
                tagged[node] = _renamed(node, ops[0].use, tagged.get(node), name, layer)
            else:
                found += _marked_edges(ops, name, layer)

    moved = {(site.label, site.cross): site for site in found}
    kept = [site for site in sites if not site.use and (site.label, site.cross) not in moved]

    def current(site: Site) -> Site:
        if site.members and site.node:
            return operator_site(site.name, site.node, [current(s) for s in site.members])
        if site.input:
            return replace(site, input=current(site.input))
        return moved.get((site.label, site.cross), site)

    return list(dict.fromkeys([*map(current, [*tagged.values(), *kept]), *found]))


def _parse(node: Node, entry: str) -> tuple[str, int | None]:
    name, at, layer = entry.partition("@")
    if name not in TABLE or (at and not (layer.isdecimal() and len(layer) < 10)):
        raise InputError(
            f"node '{node.name}' has {KEY} = '{entry}', which is not a site's name with an "
            f"optional @layer.{suggestion(name, TABLE)}"
        )
    if TABLE[name][0] == "filter":
        raise InputError(f"node '{node.name}' has {KEY} = '{entry}', which only its op can decide")
    return name, int(layer) if at else None


def _renamed(node: Node, use: Use | None, site: Site | None, name: str, layer: int | None) -> Site:
    kind = TABLE[name][0]
    if use is None or isinstance(use, Linear) != (kind == "linear"):
        what = "multiply by a constant weight" if kind == "linear" else "look up a constant table"
        raise InputError(f"node '{node.name}' has {KEY} = '{name}', but does not {what}")
    return replace(site or Site(name, layer, kind, node, use), name=name, layer=layer)


def _marked_edges(ops: list[Op], name: str, layer: int | None) -> list[Site]:
    node = ops[0].node
    if name in OPERATORS:
        members = [_marked_edges(ops, member, layer)[0] for member in OPERATORS[name]]
        return [operator_site(name, node, members), *members]
    slots = sorted({reader.slot for op in ops for reader in op.inputs if not reader.inside})
    slots = [slot for slot in slots if slot < len(node.inputs)]
    if slots and name.endswith(_FIRST_INPUT + _SECOND_INPUT):
        slot = slots[:2][-1] if name.endswith(_SECOND_INPUT) else slots[0]
        edge = Edge(node.inputs[slot], ((node, slot),))
    else:
        edge = whole_edge(node.outputs[0])
    return [Site(name, layer, "activation", edges=(edge,))]
