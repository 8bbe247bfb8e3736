"""Tracing, writing and checking one graph of a model."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import onnx_ir as ir

from onnxq.exporting import checking, lengths
from onnxq.exporting.folder import save_graph
from onnxq.exporting.packed import PackedModel, dequantizing, save_packed, with_float_compute
from onnxq.exporting.subject import Subject, resized
from onnxq.exporting.tracing import trace
from onnxq.model.shared_data import SharedStore

_MOST_TRACES = 3


def export_graph(
    subject: Subject, path: Path, store: SharedStore, packed: PackedModel | None, dtype: str
) -> tuple[list[dict[str, Any]], Any]:
    """Returns the check's results, and torch's program.

    If the trace froze a branch, the other one is tried, as it is often right at every length:
    `if n > 64: x = x[-64:]` changes nothing when n is less.
    """
    failures: list[checking.FrozenBranch] = []
    earlier: list[lengths.Case] = []  # the shapes of the traces so far, which a new one must serve
    library = packed is not None and packed.needs_library
    while len(failures) < _MOST_TRACES:
        graph, program = trace(subject, hollow=packed.weights if packed else ())
        frozen, kept = [], []
        if subject.has_lengths:
            frozen = [*earlier, *lengths.frozen_branches(subject, program)]
            kept = list(lengths.kept_branches(subject, program, graph.graph))
        try:
            with _written(graph, path, store, packed) as file:
                return checking.check(file, subject, dtype, frozen, kept, library=library), program
        except checking.FrozenBranch as failure:
            failures.append(failure)
            # Tracing the same shapes again is futile, and torch cannot trace a free axis of 1.
            if failure.case in earlier or failure.case.size == 1:
                break
            earlier.append(lengths.traced_case(subject, program, failure.case.axis))
            subject = replace(subject, inputs=resized(subject.inputs, failure.case.shapes))
    raise lengths.refusal(subject, failures[0].case, f"where {failures[0]}")


@contextmanager
def _written(
    graph: ir.Model, path: Path, store: SharedStore, packed: PackedModel | None
) -> Iterator[Path]:
    """Yields the file to check, while torch computes with the weights that it holds."""
    if store.file and not store.shares:  # an earlier trace's weights would be there twice
        store.size = store.file.seek(0)
        store.file.truncate()
    # A 4-bit checkpoint often leaves its vision encoder and its embedding in float.
    if packed is None or packed.weights.keys().isdisjoint(graph.graph.initializers):
        save_graph(graph, path, store)
        yield path
        return
    save_packed(graph, path, store, packed)
    with dequantizing(packed), with_float_compute(path, packed.compute) as exact:
        yield exact
