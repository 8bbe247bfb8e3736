"""What a plan holds."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Literal, NamedTuple

import numpy as np

from onnxq.analysis.activation_functions import Activation
from onnxq.graph import Filter, Linear, Lookup, Model, Node, Tensor, Use, Weight
from onnxq.graph.matrices import RoutedLinear
from onnxq.graph.rectifiers import Rectified
from onnxq.quant import QuantizedWeight, WeightFormat
from onnxq.rewriter.plan.attention import AttentionPlan
from onnxq.rewriter.plan.edges import RoundedEdge
from onnxq.rewriter.plan.prologues import FusedNorm
from onnxq.rewriter.settings import Options, Settings
from onnxq.rewriter.targets.protocol import Rounding
from onnxq.tagging import Site


@dataclass(frozen=True, eq=False)
class ReadyWeight:
    """A weight that comes quantized, as from a 4-bit checkpoint. The model's own is never read."""

    bits: int
    block_size: int
    symmetric: bool
    load: Callable[[], QuantizedWeight]
    order: np.ndarray | None = None  # column j of the loaded weight is input feature order[j]


@dataclass(eq=False)
class WeightJob:
    """One weight to quantize, and the uses that will read the result."""

    weight: Weight
    uses: list[Use]
    sites: list[Site]  # one for each use
    format: WeightFormat
    compute: str
    ready: ReadyWeight | None = None
    pinned: bool = False  # a budget leaves its format alone, as when a rule gave it its bits
    tied: bool = False  # a head whose codes also serve another graph's embedding

    @property
    def calibrated(self) -> bool:
        """Whether its codes are chosen with data."""
        return self.format.needs_data and not self.ready

    @property
    def is_filter(self) -> bool:
        return isinstance(self.weight, Filter)

    @property
    def integer(self) -> bool:
        """Whether it is the weight of a Conv that computes in 8 bits."""
        return self.is_filter and self.compute == "int8"

    @property
    def expanded(self) -> bool:
        """Whether the runtime turns it back to float as it loads, so that it saves bytes alone."""
        return self.is_filter and not self.integer

    @property
    def direct(self) -> bool:
        """Whether every use is a plain x·W, so that x can be scaled or reordered to suit W."""
        return all(map(is_direct, self.uses))

    @property
    def can_scale(self) -> bool:
        """Whether it has one input, which channel scales may be applied to."""
        return self.direct and len(self.uses) == 1 and not self.uses[0].routed and not self.tied


def is_direct(use: Use) -> bool:
    if not isinstance(use, Linear):
        return False
    return not (use.crosswise or use.spelling.opaque or use.spelling.transpose_input)


def needs_matrix(use: Use) -> bool:
    """Whether a use is no plain MatMul or lookup of rows, and so must read the float matrix."""
    if isinstance(use, Linear):
        return use.crosswise or (use.spelling.opaque and not use.spelling.plain_when_merged)
    return not isinstance(use, Lookup) or use.crosswise or not use.rows_are_outputs


@dataclass
class Member:
    """A linear that becomes all or part of one node, with the bias that it takes along."""

    job: WeightJob
    bias: Tensor | None
    last: Node  # the linear, or the Add of its bias


class LayerScale(NamedTuple):
    """A fixed factor on each of a linear's outputs, which goes into its scales and its bias."""

    mul: Node
    factors: np.ndarray
    needs_float32: bool  # float16 would lose the scales of some quiet row


@dataclass(eq=False)
class WeightGroup:
    """Jobs that are stored as one weight. With `members`, one node also replaces several."""

    jobs: list[WeightJob]
    members: list[Member] = field(default_factory=list)
    gate: str | None = None
    # The nodes after the members' that are absorbed too. The last one makes the result: it is the
    # gating Mul, the end of the activation function, or else the residual Add.
    tail: list[Node] = field(default_factory=list)
    activation: str | None = None
    view: Node | None = None  # a Reshape before the activation function, which will follow it
    layer_scale: LayerScale | None = None  # its Mul is the tail's first node
    row_order: np.ndarray | None = None  # under a gate: of all the jobs' rows, gate and up in turn

    @property
    def has_residual(self) -> bool:
        return bool(self.tail) and not (self.gate or self.activation)


@dataclass(eq=False)
class StackJobs:
    """The experts of one projection, to be stored as one weight."""

    routed: RoutedLinear
    jobs: list[WeightJob]  # one for each expert
    rows: np.ndarray | None = None  # the order that each expert's rows are stored in

    @property
    def orders(self) -> np.ndarray | None:
        """[E, K]: the order that each expert reads its input in, if a checkpoint changed any."""
        given = [job.ready.order if job.ready else None for job in self.jobs]
        if all(order is None for order in given):
            return None
        return np.stack([np.arange(self.routed.stack.k) if o is None else o for o in given])


@dataclass(eq=False)
class FusedExperts:
    """One stack, with the gate after it if there is one; or two, and what is between them."""

    stacks: list[StackJobs]
    activation: Activation | None = None

    @property
    def output(self) -> Tensor:
        if self.activation and len(self.stacks) == 1:
            return self.activation.output
        return self.stacks[-1].routed.output


@dataclass(eq=False)
class IntegerOp:
    """A Conv that computes in 8 bits, or a node between two such that does too."""

    node: Node
    inputs: list[Tensor]  # the activations, which are its first operands
    result: Rectified
    job: WeightJob | None = None  # a Conv's
    keeps_grid: bool = False  # its output is on the grid of its input

    @property
    def output(self) -> Tensor:
        return self.result.output


class Note(NamedTuple):
    """Something that the user should know. rewriter/notes.py has the sentence for each kind."""

    kind: Literal["shared_weight", "rounded_already", "returned_input", "separate_experts"]
    subjects: tuple[str, ...]  # sites or tensors
    details: tuple[str, ...] = ()


@dataclass(frozen=True, eq=False)
class Plan:
    """What will be done to one graph. Nothing changes it once it is made."""

    model: Model  # normalized; the passes edit it in place
    role: str  # in its bundle
    settings: Settings
    sites: Sequence[Site]  # all that the model has
    picked: Mapping[Site, Options]  # the selected ones, each with the options that rules give it
    jobs: Sequence[WeightJob]
    groups: Sequence[WeightGroup]
    skipped: Mapping[Weight, str]  # the reason that each stays as it is
    edges: Sequence[RoundedEdge]
    rounded_sites: Mapping[Site, Rounding]
    hidden_sites: Sequence[Site]  # selected, but inside a fused op
    attention: AttentionPlan
    norms: Sequence[FusedNorm]
    opset: int  # what the emitted nodes need
    experts: Sequence[FusedExperts] = ()
    integer_ops: Sequence[IntegerOp] = ()  # in the graph's order
    notes: tuple[Note, ...] = ()

    @property
    def name(self) -> str:
        """Tells it from the model's other plans, where a role may be both a file and a branch."""
        return f"{self.model.path.stem}.{self.role}" if self.model.path else self.role

    @property
    def changes_model(self) -> bool:
        return bool(self.jobs or self.edges or self.attention.fused)

    @property
    def matrix_jobs(self) -> list[WeightJob]:
        """Those of linears and lookups, which the weight options apply to."""
        return [job for job in self.jobs if not job.is_filter]

    @property
    def static_tensors(self) -> list[Tensor]:
        """Those that are rounded with a scale which calibration fixes."""
        return [
            edge.tensor
            for edge in self.edges
            if any(rounding.format.static for chain in edge.chains.values() for rounding in chain)
        ]

    @property
    def channel_scales(self) -> bool:
        """Whether calibration may scale linears' inputs.

        By default not after a static rounding, where the Mul would part DequantizeLinear from the
        linear that a runtime fuses it with.
        """
        if self.settings.channel_scales is not None:
            return self.settings.channel_scales
        inputs = {use.input for job in self.matrix_jobs for use in job.uses}
        return inputs.isdisjoint(self.static_tensors)

    @property
    def needs_data(self) -> bool:
        has_budget = bool(self.settings.max_size and self.matrix_jobs)
        has_static_scales = bool(self.static_tensors or self.integer_ops)
        return has_budget or has_static_scales or any(job.calibrated for job in self.jobs)
