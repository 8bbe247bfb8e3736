"""The work of `onnxq sites`."""

from collections.abc import Iterable
from typing import Any

from onnxq.analysis.weights import find_weights
from onnxq.errors import InputError
from onnxq.graph import Model, ModelSource
from onnxq.graph.spell_out_experts import spell_out_experts
from onnxq.model.bundle import open_bundle
from onnxq.tagging.selectors import select, site_order, sites_in, split_selectors
from onnxq.tagging.site import Site
from onnxq.tagging.tagger import tag


def sites(
    model: ModelSource,
    sites: str | Iterable[str] | None = None,
    exclude: str | Iterable[str] | None = None,
) -> dict[str, Any]:
    """List a model's sites: all of them, or those that `sites` picks and `exclude` does not."""
    wanted = None if sites is None else split_selectors(sites)
    unwanted = split_selectors(exclude) if exclude else None
    bundle = open_bundle(model)
    graphs = [spell_out_experts(step) for step in bundle.steps.values()]
    tagged = [tag(graph, find_weights(graph)) for graph in graphs]
    listed = _selected(graphs, tagged, wanted, unwanted) if wanted or unwanted else tagged
    entries = []
    for role, own in zip(bundle.steps, listed, strict=True):
        place = {} if bundle.is_single else {"graph": role}
        entries += [_describe(site) | place for site in own]
    return {"sites": entries}


def _selected(
    graphs: list[Model],
    tagged: list[list[Site]],
    wanted: list[str] | None,
    unwanted: list[str] | None,
) -> list[list[Site]]:
    """Each graph's picked sites, with the operators whose members are all picked."""
    every = [site for own in tagged for site in own]
    picked = dict.fromkeys(select(graphs, every, wanted or "all"))
    for site in select(graphs, every, unwanted) if unwanted else ():
        picked.pop(site, None)
    if not picked:
        raise InputError("the selection matches nothing")
    whole = [s for s in every if s.members and all(member in picked for member in s.members)]
    listed = sorted([*picked, *whole], key=site_order)
    return [sites_in(graph, own, listed) for graph, own in zip(graphs, tagged, strict=True)]


def _describe(site: Site) -> dict[str, Any]:
    entry: dict[str, Any] = {
        "site": site.name,
        "layer": site.layer,
        "kind": site.kind,
        "tags": list(site.tags),
        "cross": site.cross,
        "hidden": site.hidden,
    }
    if site.node:
        entry["node"] = site.node.name
    if site.use:
        n, k = site.use.n, site.use.k
        entry |= {"weight": site.use.name, "shape": [n, k], "k": k, "n": n}
    elif site.kind == "embedding":
        entry |= {"weight": None, "shape": None, "k": None, "n": None}
    else:
        entry["tensors"] = [edge.tensor.name for edge in site.edges]
    return entry
