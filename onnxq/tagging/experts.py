"""Name the linears of a mixture of experts, and the routers that choose among them."""

from collections.abc import Container, Iterable, Iterator
from dataclasses import replace

from onnxq.graph import Linear, Node, Tensor, Use
from onnxq.graph.ir import producer
from onnxq.graph.matrices import WEIGHT_OPS
from onnxq.graph.ops import DOMAIN, MICROSOFT
from onnxq.tagging.flow import Flow, Op
from onnxq.tagging.site import Site

_MOST_EXPERTS = 1024  # a wider linear before a TopK is a head, whose best classes are picked
_MOST_STEPS = 48
_ROLES = ("mlp_gate_up", "mlp_gate", "mlp_up", "mlp_down")


def find_routers(flow: Flow, linears: Iterable[Op]) -> dict[Op, Op | None]:
    """Each router among the linears, and the experts that read what it reads, if any are known."""
    stacks = [op for op in flow.ops if op.use and _is_stack(op.use)]
    readers = {reader.value.root: op for op in stacks for reader in op.inputs}
    choosers = {_chooser(op.use.routed.chosen) for op in stacks if op.use and op.use.routed}
    return {
        op: readers.get(op.inputs[0].value.root)
        for op in linears
        if op.use and op.inputs and _is_router(op.use, choosers)
    }


def _is_stack(use: Use) -> bool:
    return use.routed is not None or use.node.is_op("ExpertMatMul", domain=DOMAIN)


def _chooser(chosen: Tensor) -> Node | None:
    node = producer(chosen)
    while node and node.inputs and not node.is_op("TopK", "ArgMax"):
        node = producer(node.inputs[0])
    return node


def _is_router(use: Use, choosers: Container[Node | None]) -> bool:
    """Whether a linear's scores choose among experts, with no other linear on the way."""
    if not isinstance(use, Linear) or use.routed or use.n > _MOST_EXPERTS:
        return False
    pending = [use.output]
    for tensor in pending:
        for node in tensor.outputs:
            if node.is_op("MoE", "QMoE", domain=MICROSOFT) and node.input(1) is tensor:
                return True
            is_choice = (node.is_op("TopK") or node in choosers) and node.inputs[0] is tensor
            if is_choice and node.outputs[-1].outputs:  # it is acted on
                return True
            passes_scores = node.op not in (*WEIGHT_OPS, "Shape", "TopK") and not node.domain
            if passes_scores and len(pending) < _MOST_STEPS:
                pending += [output for output in node.outputs if output not in pending]
    return False


def each_expert(site: Site) -> Iterator[Site]:
    """The flow has one linear for all the experts of a stack. Each is a site, of one name."""
    if not site.use or not _is_stack(site.use):
        yield site
        return
    name = site.name.replace("mlp", "expert") if site.name in _ROLES else "expert_other"
    for use in site.use.routed.uses if site.use.routed else [site.use]:
        yield replace(site, name=name, node=use.node, use=use)
