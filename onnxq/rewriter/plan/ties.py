"""Keep a head that is tied to another graph's embedding one weight, as it is within one graph.

A vision-language model has the two in separate graphs. They are quantized and stored once only if
they get one format, and the head's input gets no channel scales.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from onnxq.graph import Lookup
from onnxq.rewriter.plan.selection import Picked, TaggedGraph
from onnxq.rewriter.settings import Options, Settings
from onnxq.tagging import Site


class Tie(NamedTuple):
    head: Site
    embedding: Site


def find_ties(graphs: Sequence[TaggedGraph]) -> list[Tie]:
    return [
        Tie(head, table)
        for graph in graphs
        for head in graph.sites
        if head.name == "lm_head" and not _is_looked_up(head)
        for other in graphs
        if other is not graph
        for table in other.sites
        if table.name == "embed" and _have_equal_weights(head, table)
    ]


def _is_looked_up(site: Site) -> bool:
    return bool(site.use and any(isinstance(use, Lookup) for use in site.use.weight.uses))


def _have_equal_weights(head: Site, table: Site) -> bool:
    if not head.use or not table.use:
        return False
    first, second = head.use.weight, table.use.weight
    if first.reason or second.reason or (first.n, first.k) != (second.n, second.k):
        return False
    return all(map(np.array_equal, first.values(), second.values()))  # by rows, to stop early


def pick_together(tie: Tie, picked: Picked, excluded: set[Site], settings: Settings) -> None:
    """Give both sites the finest format that a rule gives either, in `picked`."""
    if tie.embedding not in picked:
        return
    if tie.head not in picked:  # the float table stays, so a quantized copy would only add bytes
        del picked[tie.embedding]
        excluded.add(tie.embedding)
        return

    def fineness(options: Options) -> tuple[int, int]:
        assert tie.head.use
        format = settings.weight_format(options, table=True)
        return format.bits, -format.block_length(tie.head.use.n, tie.head.use.k)

    finest = max((picked[site] for site in tie if picked[site]), key=fineness, default={})
    compute = {name: value for name, value in picked[tie.head].items() if name == "compute"}
    picked[tie.head], picked[tie.embedding] = finest | compute, finest
