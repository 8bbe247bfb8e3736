"""Plan the activation sites: which reader of which tensor sees which roundings."""

import zlib
from collections import deque
from dataclasses import replace

import numpy as np

from onnxq.errors import InputError
from onnxq.graph import Tensor
from onnxq.graph.evaluator import FLOAT_TYPES
from onnxq.graph.ir import producer
from onnxq.graph.ops import DOMAIN
from onnxq.rewriter.plan.edges import Reader, RoundedEdge
from onnxq.rewriter.plan.records import Note
from onnxq.rewriter.plan.selection import Picked, is_weight_site
from onnxq.rewriter.settings import Settings
from onnxq.rewriter.targets.protocol import Rounding
from onnxq.tagging import Site, table_position


def plan_activations(
    picked: Picked, settings: Settings
) -> tuple[list[RoundedEdge], dict[Site, Rounding], list[Note]]:
    """The edges to round, each site's rounding, and notes."""
    edges: dict[Tensor, RoundedEdge] = {}
    roundings: dict[Site, Rounding] = {}
    notes = []
    sites = [site for site in picked if not is_weight_site(site) and site.edges]
    # The table lists the sites in the order that a value passes through them.
    for site in sorted(sites, key=lambda site: table_position(site.name)):
        if all(_is_rounded(edge.tensor) for edge in site.edges):
            notes.append(Note("rounded_already", (site.label,)))
            continue
        roundings[site] = rounding = _rounding_of(site, picked, settings)
        for edge in site.edges:
            if edge.tensor not in edges:
                edges[edge.tensor] = RoundedEdge(edge.tensor, _float_type(edge.tensor, site))
            if edge.tensor.shape == ():
                rounding = replace(rounding, format=replace(rounding.format, group="tensor"))
            readers: list[Reader] = [*edge.readers]
            if edge.graph_output and producer(edge.tensor):
                readers.append(None)
            elif edge.graph_output:
                # The two have one name, so they cannot differ.
                notes.append(Note("returned_input", (f"'{edge.tensor.name}'",)))
            for reader in readers:
                chain = edges[edge.tensor].chains.setdefault(reader, [])
                if all(step.format != rounding.format for step in chain):
                    chain.append(rounding)
    return list(edges.values()), roundings, notes


def _rounding_of(site: Site, picked: Picked, settings: Settings) -> Rounding:
    try:
        format = settings.activation_format(picked[site])
    except InputError as error:
        raise InputError(f"{site.label}: {error}") from None
    place = f"{site.label}/cross" if site.cross else site.label
    return Rounding(format, zlib.crc32(place.encode()) if format.stochastic else 0)


def _is_rounded(tensor: Tensor) -> bool:
    node = producer(tensor)
    return node is not None and (
        node.op == "DequantizeLinear" or node.is_op("QuantizeDequantize", domain=DOMAIN)
    )


def _float_type(tensor: Tensor, site: Site) -> np.dtype:
    dtype = tensor.dtype if tensor.dtype is not None else _nearest_float_type(tensor)
    if dtype is None or dtype not in FLOAT_TYPES:
        kind = "an unknown element type" if dtype is None else f"the element type {dtype}"
        raise InputError(f"{site.label}: cannot round '{tensor.name}', which has {kind}")
    return dtype


def _nearest_float_type(tensor: Tensor) -> np.dtype | None:
    """Type inference stops at ONNX Runtime's own ops, which keep the type of their float inputs."""
    seen, pending = {tensor}, deque([tensor])
    while pending:
        node = producer(pending.popleft())
        for source in node.inputs if node else ():
            if source.dtype is not None and source.dtype in FLOAT_TYPES:
                return source.dtype
            if source.dtype is None and source not in seen:
                seen.add(source)
                pending.append(source)
    return None
