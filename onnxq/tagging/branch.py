"""A recognized attention or MLP, and the places in it that have names."""

from dataclasses import dataclass, field
from typing import Literal

from onnxq.tagging.flow import Op, Reader, Value, common_ancestor
from onnxq.tagging.steps import Place, is_view_of, only, towards


@dataclass(eq=False)
class Branch:
    kind: Literal["attn", "mlp"]
    main_op: Op  # the attention or the down projection, whose result is in this layer
    anchor: Value | None  # an operand of that op, which tells what came before the branch
    cross: bool = False
    is_self: bool = False  # the queries and the keys are known to come from one stream
    entries: list[Reader] = field(default_factory=list)  # the linears that read the stream
    exit: Op | None = None  # the linear whose result goes back to it
    linears: dict[str, Op] = field(default_factory=dict)
    places: dict[str, Place] = field(default_factory=dict)
    operators: dict[str, Op] = field(default_factory=dict)
    layer: int = 0

    @property
    def input(self) -> Value | None:
        """The value that fans out to the entries."""
        return common_ancestor([reader.value for reader in self.entries])

    def name_inputs(self, shared: str, each: dict[str, Op]) -> None:
        """Name the value that the entries share, and what each of these linears reads."""
        fan = self.input
        if fan:
            self.places[shared] = towards(fan, *self.entries)
        for name, linear in each.items():
            for reader in linear.inputs:
                # Where they are one value, both names must be one edge, or it is rounded twice.
                same = fan and is_view_of(reader.value, fan)
                self.places[name] = towards(fan, reader) if fan and same else only(reader)
