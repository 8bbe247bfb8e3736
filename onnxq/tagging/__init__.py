"""Find the named sites of a transformer from its graph's structure, and select among them."""

from onnxq.tagging.listing import sites
from onnxq.tagging.selectors import select, sites_in, split_selectors
from onnxq.tagging.site import Attention, Edge, Site
from onnxq.tagging.table import OPERATORS, TABLE, TAGS, table_position
from onnxq.tagging.tagger import survey, tag

__all__ = [
    "OPERATORS",
    "TABLE",
    "TAGS",
    "Attention",
    "Edge",
    "Site",
    "select",
    "sites",
    "sites_in",
    "split_selectors",
    "survey",
    "table_position",
    "tag",
]
