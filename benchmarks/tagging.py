"""Show that tagging takes time in proportion to the nodes: `python -m benchmarks.tagging`."""

import time

from onnxq.graph import find_weights, load
from onnxq.tagging import select, tag
from tests.tagging.graphs import Builder


def blocks(builder: Builder, size: int) -> str:
    stream = "x"
    while len(builder.nodes) < size:
        stream = builder.block(stream, f"{len(builder.nodes)}.")
    return stream


def chain(builder: Builder, size: int) -> str:
    value = "x"
    for _ in range(size):
        value = builder.op("Relu", value)
    return builder.linear(value, "last")


def fan(builder: Builder, size: int) -> str:
    """One input read by every product, and one long sum of their results."""
    total = "x"
    while len(builder.nodes) < size:
        total = builder.op("Add", total, builder.mlp("x", f"{len(builder.nodes)}.", width=32))
    return total


def main() -> None:
    for shape in (blocks, chain, fan):
        for size in (10_000, 100_000):
            builder = Builder()
            model = load(builder.model(shape(builder, size)))
            weights = find_weights(model)
            start = time.process_time()
            sites = select(model, tag(model, weights), "all")
            seconds = time.process_time() - start
            print(f"{shape.__name__:6} {size:7,} nodes {len(sites):7,} sites {seconds:6.2f} s")


if __name__ == "__main__":
    main()
