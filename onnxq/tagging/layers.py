"""Number the layers by following the data, so that the order of the nodes does not matter."""

from collections import Counter
from dataclasses import dataclass, field
from typing import NamedTuple

from onnxq.graph import Graph
from onnxq.tagging.branch import Branch
from onnxq.tagging.flow import BILINEAR, LINEAR, Flow, Op, Reader, Value
from onnxq.tagging.steps import path

_SELF, _CROSS, _MLP = range(3)  # the stages of a layer


class _Progress(NamedTuple):
    """The last branch that a value has been through."""

    layer: int  # within its stack
    stage: int
    stack: int  # an encoder, a decoder, a tower


@dataclass
class Layers:
    before: dict[Value, _Progress] = field(default_factory=dict)
    after: dict[Value, _Progress] = field(default_factory=dict)
    offsets: dict[int, int] = field(default_factory=dict)
    bypassed: set[Op] = field(default_factory=set)

    def number(self, progress: _Progress) -> int:
        return self.offsets[progress.stack] + progress.layer

    def around(self, op: Op) -> int | None:
        """The layer of an op that is part of no recognized branch; None outside the blocks."""
        before, after = self.before.get(op.outputs[0]), self.after.get(op.outputs[0])
        if op not in self.bypassed and not (before and after):
            return None
        progress = before if before and (before.stage != _MLP or not after) else after
        return self.number(progress) if progress else None

    def nearest(self, op: Op, name: str) -> int | None:
        """The layer that a site of this name would be in, if it were at this op."""
        before, after = self.before.get(op.outputs[0]), self.after.get(op.outputs[0])
        trails = name.startswith(("add_", "attn_proj")) or (before and before.stage != _MLP)
        progress = (before or after) if trails else (after or before)
        return self.number(progress) if progress else None


def number_layers(flow: Flow, branches: list[Branch]) -> Layers:
    """Set each branch's layer. Stacks in one graph are numbered in turn, encoder before decoder."""
    layers = Layers(bypassed=_bypassed_linears(flow))
    by_op = {branch.main_op: branch for branch in branches}
    stacks: dict[Value | Op, int] = {}
    heights: dict[int, int] = {}  # in the order that the stacks end
    graphs: dict[int, Graph] = {}
    for op in flow.ops:
        reached = [layers.before[r.value] for r in op.inputs if r.value in layers.before]
        progress = max(reached, default=None)
        if branch := by_op.get(op):
            # Only the query counts: a cross-attention's keys have been through another stack.
            previous = layers.before.get(branch.anchor) if branch.anchor else progress
            stage = _MLP if branch.kind == "mlp" else _CROSS if branch.cross else _SELF
            if previous:
                progress = _Progress(
                    previous.layer + (stage <= previous.stage), stage, previous.stack
                )
            else:
                start = branch.input.root if branch.input else op
                progress = _Progress(0, stage, stacks.setdefault(start, len(stacks)))
            heights[progress.stack] = max(heights.pop(progress.stack, 0), progress.layer + 1)
            graphs.setdefault(progress.stack, op.node.graph)
        if progress:
            layers.before.update(dict.fromkeys(op.outputs, progress))

    counts: Counter[Graph] = Counter()  # the branches of an If each start from 0
    for stack, height in heights.items():
        layers.offsets[stack] = counts[graphs[stack]]
        counts[graphs[stack]] += height
    for branch in branches:
        branch.layer = layers.number(layers.before[branch.main_op.outputs[0]])

    for op in reversed(flow.ops):
        known = layers.before if op in by_op else layers.after
        if ahead := [known[value] for value in op.outputs if value in known]:
            for reader in op.inputs:
                layers.after[reader.value] = min(*ahead, layers.after.get(reader.value, ahead[0]))
    return layers


def _bypassed_linears(flow: Flow) -> set[Op]:
    """The linears that a skip connection goes around, which stems and heads are not."""
    count: dict[Value, int] = {}  # of linears upstream; at a sum, by the shorter way
    for op in flow.ops:
        counts = [count.get(reader.value, 0) for reader in op.inputs] or [0]
        skips = [count.get(r.value, 0) for r in op.inputs if _could_be_skip(r)]
        fewest = min(skips, default=max(counts))
        count.update(dict.fromkeys(op.outputs, fewest + (op.kind == LINEAR)))
    lowest = dict(count)  # the least count at or after a value
    for op in reversed(flow.ops):
        for reader in op.inputs:
            ahead = min(lowest[value] for value in op.outputs)
            lowest[reader.value] = min(ahead, lowest.get(reader.value, 0))
    return {op for op in flow.of_kind(LINEAR) if lowest[op.outputs[0]] < count[op.outputs[0]]}


def _could_be_skip(term: Reader) -> bool:
    """A term of a sum that something else reads too, other than a mask on attention scores."""
    if term.op.kind != "Add":
        return False
    if any(source.made_by(BILINEAR) for source in term.op.outputs[0].sources or ()):
        return False
    return any(len(value.readers) > 1 for value in (term.value.root, *path(term.value)))
