"""Write a rewrite to its scratch files, as often as the check asks, and measure each."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from tempfile import TemporaryDirectory

from onnxq.errors import warn
from onnxq.graph import Model, load
from onnxq.model.bundle import Bundle
from onnxq.model.shared_data import SharedStore, save_graphs
from onnxq.rewriter.emitting import Emitted, emit, plain_graphs
from onnxq.rewriter.notes import warnings_on
from onnxq.rewriter.plan import Plan, ReadyWeight, make_plans
from onnxq.rewriter.quantizing import Calibration
from onnxq.rewriter.settings import Settings


@dataclass
class Planner:
    """Makes plans for a bundle, and gives each warning on them once."""

    bundle: Bundle
    ready: Mapping[str, ReadyWeight]
    _said: set[str] = field(default_factory=set)

    def plans(self, settings: Settings) -> list[Plan]:
        return make_plans(plain_graphs(self.bundle, settings), settings, self.ready)

    def warn_of(self, plans: Sequence[Plan]) -> None:
        for warning in warnings_on(plans):
            if warning not in self._said:
                self._said.add(warning)
                warn(warning)


@dataclass
class Draft:
    """The one set of files that a rewrite works on. Each `write` replaces what they held."""

    planner: Planner
    names: Mapping[str, str]  # of the files, by role
    store: SharedStore
    scratch: Path | None  # None if the result stays in memory
    calibration: Calibration
    emitted: list[Emitted] = field(default_factory=list)

    @property
    def settings(self) -> Settings | None:
        """Those that the files were written with."""
        return self.emitted[0].plan.settings if self.emitted else None

    def write(self, plans: Sequence[Plan]) -> None:
        """This uses the plans' models up."""
        self.emitted = []
        self.store.clear()
        self.emitted = emit(self.planner.bundle, plans, self.names, self.store, self.calibration)
        if self.scratch:
            save_graphs(self.store, self.scratch)

    @contextmanager
    def spare(self) -> Iterator["Draft"]:
        """Other files, for trials that must not cost the work in these."""
        if not self.scratch or not self.store.name:
            yield replace(self, store=SharedStore(None), emitted=[])
            return
        with (
            TemporaryDirectory(dir=self.scratch) as name,
            Path(name, self.store.name).open("xb") as file,
        ):
            yield replace(
                self, store=SharedStore(self.store.name, file), scratch=Path(name), emitted=[]
            )

    def open(self) -> Bundle:
        def graph(name: str) -> Model:
            return load(self.scratch / name if self.scratch else self.store.graphs[name])

        return Bundle({role: graph(name) for role, name in self.names.items()}, self.scratch)
