"""A loaded model: its editable graph, its opsets and functions, and the files it came from."""

from collections.abc import Iterator, Sequence
from functools import cached_property
from pathlib import Path

import onnx

from onnxq.graph.build import build_graph, domain_name
from onnxq.graph.constants import Constants
from onnxq.graph.ir import Node

FunctionKey = tuple[str, str, str]  # domain, name, overload


class Model:
    def __init__(
        self, proto: onnx.ModelProto, path: Path | None = None, files: Sequence[Path] = ()
    ) -> None:
        self.proto = proto  # never changed; its external tensors have absolute locations
        self.path = path
        self.files = list(files)
        self.ir_version: int = proto.ir_version
        self.opsets = {domain_name(entry.domain): entry.version for entry in proto.opset_import}
        self.graph = build_graph(proto, self.opset)
        self.functions: dict[FunctionKey, onnx.FunctionProto] = {
            (function.domain, function.name, function.overload): function
            for function in proto.functions
        }
        self.metadata: dict[str, str] = {}  # entries to add or replace
        self.types_inferred = False

    @property
    def opset(self) -> int:
        return self.opsets.get("", 1)

    @cached_property
    def constants(self) -> Constants:
        """What was constant when this was first asked for."""
        return Constants(self.graph, self.opset)

    def nodes(self) -> Iterator[Node]:
        """Every node in topological order, each followed by those of its subgraphs."""
        return self.graph.walk()

    def fresh_name(self, wanted: str) -> str:
        """A name that no tensor or node has, in any scope."""
        return self.graph.fresh_name(wanted)
