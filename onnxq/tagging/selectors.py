"""Turn text such as `linear,te_like@2-5` into sites."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase
from typing import TYPE_CHECKING

from onnxq.errors import InputError, suggestion
from onnxq.tagging.site import Site, whole_edge
from onnxq.tagging.table import DEFAULT_SITES, TABLE, TAGS, table_position

if TYPE_CHECKING:
    from onnxq.graph import Model, Tensor

_PREFIXES = ("node:", "tensor:", "weight:")
_LAYERS = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")


def select(
    models: Sequence[Model], sites: Sequence[Site], selectors: str | Iterable[str]
) -> list[Site]:
    """The sites that any selector picks, each once, by layer and then in the table's order.

    `sites` are those of all the graphs in `models`. An operator site is shorthand, so its members
    come back in its place. Hidden sites are included. A selector that picks nothing is an error,
    except for those of the default.
    """
    picked: dict[Site, None] = {}
    for selector in split_selectors(selectors):
        for site in _matches(models, sites, selector):
            picked.update(dict.fromkeys(site.members or (site,)))
    return sorted(picked, key=site_order)


def sites_in(model: Model, own: Sequence[Site], picked: Iterable[Site]) -> list[Site]:
    """Those of `picked` that lie in one graph, whose tagged sites are `own`."""
    tagged, tensors = set(own), _tensors(model)
    return [s for s in picked if s in tagged or any(edge.tensor in tensors for edge in s.edges)]


def site_order(site: Site) -> tuple[int, int, bool, int]:
    """Tables, then the layers, then what follows them. In a layer, cross-attention is second."""
    if site.layer is None:
        return (0 if site.name == "embed" else 2, 0, False, table_position(site.name))
    position = table_position(site.name)
    return (1, site.layer, site.cross or position >= table_position("re_mlp_out_re"), position)


def split_selectors(selectors: str | Iterable[str]) -> list[str]:
    """Split on commas and check the spelling, which needs no model.

    In a list, an entry that names a node, tensor or weight is not split, so it may hold a comma.
    """
    parts: list[str] = []
    if isinstance(selectors, str):
        parts = selectors.split(",")
    else:
        for entry in selectors:
            parts += [entry] if entry.startswith(_PREFIXES) else entry.split(",")
    parts = [part.strip() for part in parts if part.strip()]
    if not parts:
        raise InputError("the selection is empty. Give a tag or a site name, such as 'linear'")
    for part in parts:
        if not part.startswith(_PREFIXES):
            parse_selector(part)
    return parts


def parse_selector(selector: str) -> tuple[str, range | None]:
    """Split `NAME`, `NAME@3` or `NAME@2-5` into a known name or tag, and its layers."""
    name, at, layers = selector.partition("@")
    if name not in TABLE and name not in TAGS:
        hint = suggestion(name.lower(), [*TAGS, *TABLE]) or f" The tags are {', '.join(TAGS)}."
        raise InputError(f"unknown selector '{name}'.{hint}")
    if not at:
        return name, None
    match = _LAYERS.fullmatch(layers)
    if not match or int(match[1]) > int(match[2] or match[1]):
        raise InputError(f"bad layers in '{selector}'. Write {name}@3, or {name}@2-5 for a range")
    return name, range(int(match[1]), int(match[2] or match[1]) + 1)


def _matches(models: Sequence[Model], sites: Sequence[Site], selector: str) -> list[Site]:
    if selector.startswith("node:"):
        return _of_nodes(sites, selector.removeprefix("node:"))
    if selector.startswith("weight:"):
        return _of_weights(sites, selector.removeprefix("weight:"))
    if selector.startswith("tensor:"):
        return _of_tensor(models, selector.removeprefix("tensor:"))

    name, layers = parse_selector(selector)
    if name == "linear_in":
        named = [site.input for site in sites if site.input and "linear" in site.tags]
    else:
        named = [site for site in sites if name == site.name or name in site.tags]
    found = [site for site in named if layers is None or _in_layers(site, layers)]
    if not found and selector not in DEFAULT_SITES:
        raise InputError(f"'{selector}' matches nothing{_why_not(name, named, sites)}")
    return found


def _in_layers(site: Site, layers: range) -> bool:
    return site.layer is not None and site.layer in layers


def _why_not(name: str, named: Sequence[Site], sites: Sequence[Site]) -> str:
    layers = [site.layer for site in named if site.layer is not None]
    if layers:
        return f": '{name}' is found in layers {min(layers)} to {max(layers)}"
    if named:
        return f": '{name}' is outside the layers"
    present = sorted({word for site in sites for word in (site.name, *site.tags)})
    return f" in this model.{suggestion(name, present)} `onnxq sites` lists what it has"


def _of_nodes(sites: Sequence[Site], glob: str) -> list[Site]:
    """The weight sites of the matching nodes or, if none has a matrix, all their sites.

    A broad pattern that is meant for weights must not also round the residual stream.
    """
    found = _named([(site.node.name, site) for site in sites if site.node], "node", glob)
    if any(site.kind in ("linear", "embedding") for site in found):
        return [site for site in found if site.kind != "operator"]
    return found


def _of_weights(sites: Sequence[Site], glob: str) -> list[Site]:
    uses = [(site.use, site) for site in sites if site.use]
    names = [(name, site) for use, site in uses for name in (use.name, use.weight.name)]
    return _named(names, "weight", glob)


def _named(names: list[tuple[str, Site]], what: str, glob: str) -> list[Site]:
    """A name that exists is taken literally, even if it has brackets or stars."""
    found = [site for name, site in names if name == glob]
    found = found or [site for name, site in names if fnmatchcase(name, glob)]
    if not found:
        hint = suggestion(glob, {name for name, _ in names})
        raise InputError(f"'{what}:{glob}' matches no {what} that has a site.{hint}")
    return found


def _of_tensor(models: Sequence[Model], name: str) -> list[Site]:
    """A site for each graph that has a tensor of this name. Sibling subgraphs may have one each."""
    tensors = [_tensors(model) for model in models]
    edges = [[whole_edge(tensor) for tensor in own if tensor.name == name] for own in tensors]
    if not any(edges):
        hint = suggestion(name, [tensor.name for own in tensors for tensor in own])
        raise InputError(f"the model has no tensor named '{name}'.{hint}")
    read = [own for own in edges if any(edge.readers or edge.graph_output for edge in own)]
    if not read:
        raise InputError(f"nothing reads tensor '{name}'")
    return [Site(f"tensor:{name}", None, "activation", edges=tuple(own)) for own in read]


def _tensors(model: Model) -> dict[Tensor, None]:
    return {t: None for node in model.nodes() for t in (*node.inputs, *node.outputs) if t.name}
