"""How a matcher gives up."""

from onnxq.graph.evaluator import CannotEvaluate

# What is raised when a graph's shapes, attributes or constants do not fit what a matcher expects.
MISFITS = (ArithmeticError, LookupError, ValueError, CannotEvaluate)


class Unproved(Exception):
    """Why a part of a graph cannot be taken for what it seems to be."""
