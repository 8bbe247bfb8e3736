"""Apply the selectors and rules: which sites are picked, and each one's own options.

A selector applies to all of a model's graphs at once, so it need match in only one of them.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from onnxq.errors import InputError
from onnxq.graph import Model
from onnxq.rewriter.options import ACTIVATION_OPTIONS, WEIGHT_OPTIONS
from onnxq.rewriter.settings import Options, Settings, merge_options
from onnxq.tagging import Site, select

Picked = dict[Site, dict[str, Any]]


class TaggedGraph(NamedTuple):
    role: str
    model: Model
    sites: Sequence[Site]


def is_weight_site(site: Site) -> bool:
    return site.kind in ("linear", "embedding")


def pick_sites(graphs: Sequence[TaggedGraph], settings: Settings) -> tuple[Picked, set[Site]]:
    """The picked sites with the options that rules give them, and the sites that were excluded."""
    picked: Picked = {site: {} for site in _select(graphs, settings.sites)}
    excluded: set[Site] = set()
    for rule in settings.rules:
        try:
            _apply(rule.options, _rule_sites(graphs, rule.options), picked, excluded)
        except InputError as error:
            raise InputError(f"{rule.origin}: {error}") from None
    excluded.update(_select(graphs, settings.exclude))
    remaining = {site: own for site, own in picked.items() if site not in excluded}
    if picked and not remaining:
        raise InputError("the selection matches nothing: every selected site is excluded")
    if settings.is_control:
        remaining = {
            s: own for s, own in remaining.items() if is_weight_site(s) or s.kind == "filter"
        }
    return remaining, excluded


def _select(graphs: Sequence[TaggedGraph], selectors: Sequence[str]) -> list[Site]:
    if not selectors:
        return []
    sites = [site for graph in graphs for site in graph.sites]
    return select([graph.model for graph in graphs], sites, selectors)


def _rule_sites(graphs: Sequence[TaggedGraph], options: Options) -> list[Site]:
    """A rule with only weight options leaves activation sites alone, and the other way round."""
    if "graph" in options:
        graphs = _with_role(graphs, options["graph"])
    left_out = set(_select(graphs, options.get("exclude", ())))
    found = [site for site in _select(graphs, options["sites"]) if site not in left_out]
    for_weights = [name for name in options if name in WEIGHT_OPTIONS]
    for_activations = [name for name in options if name in ACTIVATION_OPTIONS]
    if not for_weights and not for_activations:
        return found

    if found and all(site.kind == "filter" for site in found):
        raise InputError("filters are always 8-bit: a rule can only select or skip them")
    found = [site for site in found if site.kind != "filter"]
    if for_weights and not any(map(is_weight_site, found)):
        hint = " For activations it is 'act_bits'." if for_weights[0] == "bits" else ""
        raise InputError(
            f"'{for_weights[0]}' is for weight sites, and the rule selects none.{hint}"
        )
    if for_activations and all(map(is_weight_site, found)):
        raise InputError(
            f"'{for_activations[0]}' is for activation sites, and the rule selects none."
        )
    return [site for site in found if (for_weights if is_weight_site(site) else for_activations)]


def _with_role(graphs: Sequence[TaggedGraph], role: str) -> list[TaggedGraph]:
    chosen = [graph for graph in graphs if graph.role == role]
    if not chosen:
        roles = ", ".join(dict.fromkeys(graph.role for graph in graphs))
        raise InputError(f"the model has no graph '{role}'; it has {roles}")
    return chosen


def _apply(options: Options, sites: list[Site], picked: Picked, excluded: set[Site]) -> None:
    if options.get("skip"):
        excluded.update(sites)
        return
    own = {k: v for k, v in options.items() if k not in ("sites", "exclude", "skip", "graph")}
    excluded.difference_update(sites)
    for site in sites:
        picked[site] = merge_options(picked.get(site, {}), own)
