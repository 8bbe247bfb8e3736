"""Limits far above real use, so that a damaged model is refused before it exhausts the machine."""

MAX_NESTING = 30  # subgraphs in subgraphs, or calls in functions; protobuf itself stops near 32
MAX_INLINED_NODES = 5_000_000
MAX_TENSOR_ELEMENTS = 2**36
MAX_FOLDED_ELEMENTS = 2**31  # a constant that is computed, and so held in memory
