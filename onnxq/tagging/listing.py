"""The work of `onnxq sites`."""

from collections.abc import Iterable
from typing import Any

from onnxq.errors import InputError
from onnxq.graph import ModelSource, find_weights, load
from onnxq.graph.stacked import spell_out_experts
from onnxq.tagging.selectors import select, site_order, split_selectors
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
    loaded = spell_out_experts(load(model))
    tagged = listed = tag(loaded, find_weights(loaded))
    if wanted or unwanted:
        picked = dict.fromkeys(select(loaded, tagged, wanted or "all"))
        for site in select(loaded, tagged, unwanted) if unwanted else ():
            picked.pop(site, None)
        if not picked:
            raise InputError("the selection matches nothing")
        whole = [s for s in tagged if s.members and all(member in picked for member in s.members)]
        listed = sorted([*picked, *whole], key=site_order)
    return {"sites": [_describe(site) for site in listed]}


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
