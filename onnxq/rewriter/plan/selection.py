"""Apply the selectors and rules: which sites are picked, and each one's own options."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from onnxq.errors import InputError
from onnxq.graph import Model
from onnxq.rewriter.options import ACTIVATION_OPTIONS, WEIGHT_OPTIONS
from onnxq.rewriter.settings import Options, Rule, Settings, merge_options
from onnxq.tagging import Site, select, split_selectors
from onnxq.tagging.table import DEFAULT_SITES

Picked = dict[Site, dict[str, Any]]


def is_weight_site(site: Site) -> bool:
    return site.kind in ("linear", "embedding")


def pick_sites(model: Model, sites: Sequence[Site], settings: Settings) -> tuple[Picked, set[Site]]:
    """The picked sites with the options that rules give them, and the sites that were excluded."""
    options = settings.options
    find = partial(_select_any if settings.lenient else select, model, sites)
    picked: Picked = {site: {} for site in find(options.get("sites", DEFAULT_SITES))}
    excluded: set[Site] = set()
    for rule in settings.rules:
        try:
            _apply(rule, _rule_sites(find, rule.options, settings.lenient), picked, excluded)
        except InputError as error:
            raise InputError(f"{rule.origin}: {error}") from None
    was_any = bool(picked)
    if "exclude" in options:
        excluded.update(find(options["exclude"]))
    picked = {site: own for site, own in picked.items() if site not in excluded}
    if was_any and not picked and not settings.lenient:
        raise InputError("the selection matches nothing: every selected site is excluded")
    return picked, excluded


def _select_any(model: Model, sites: Sequence[Site], selectors: Sequence[str]) -> list[Site]:
    """Like `select`, but a selector may match nothing."""
    found = []
    for selector in split_selectors(selectors):
        with suppress(InputError):
            found += select(model, sites, [selector])
    return found


def _rule_sites(find: Callable[[Any], list[Site]], options: Options, lenient: bool) -> list[Site]:
    """A rule with only weight options leaves activation sites alone, and the other way round."""
    found = find(options["sites"])
    left_out = set(find(options["exclude"])) if "exclude" in options else set()
    found = [site for site in found if site not in left_out]
    if options.keys() & {*WEIGHT_OPTIONS, *ACTIVATION_OPTIONS}:
        if found and not lenient and all(site.kind == "filter" for site in found):
            raise InputError("filters are always 8-bit: a rule can only select or skip them")
        found = [site for site in found if site.kind != "filter"]
    wanted = set()
    for of_weights, names in ((True, WEIGHT_OPTIONS), (False, ACTIVATION_OPTIONS)):
        given = [name for name in options if name in names]
        if given and not lenient and not any(is_weight_site(site) == of_weights for site in found):
            kind = "weight" if of_weights else "activation"
            hint = " For activations it is 'act_bits'." if given[0] == "bits" else ""
            raise InputError(f"'{given[0]}' is for {kind} sites, and the rule selects none.{hint}")
        if given:
            wanted.add(of_weights)
    return [site for site in found if not wanted or is_weight_site(site) in wanted]


def _apply(rule: Rule, sites: list[Site], picked: Picked, excluded: set[Site]) -> None:
    own = {k: v for k, v in rule.options.items() if k not in ("sites", "exclude", "skip")}
    if rule.options.get("skip"):
        excluded.update(sites)
        return
    excluded.difference_update(sites)
    for site in sites:
        picked[site] = merge_options(picked.get(site, {}), own)
