"""Where a rewrite's files go, and writing them there."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

from onnxq.errors import InputError, warn
from onnxq.files import PathLike, check_outputs, free_name, is_among, is_untouched, stamped
from onnxq.graph.locate import REWRITTEN_SUFFIX
from onnxq.graph.output import fixed_data_path, is_model_name, usual_data_path
from onnxq.hosts import web
from onnxq.model.bundle import MODEL, Bundle, check_no_other_graphs
from onnxq.model.shared_data import SharedStore, check_graph_paths, staged_graphs

_DEFAULT_FOLDER = "int4"


@dataclass(frozen=True)
class Destination:
    path: Path | None  # names the whole: a file or a folder; None if the result stays in memory
    graphs: dict[str, Path]  # by role
    inputs: Sequence[Path]  # which no output may replace
    root: Path  # gets the tokenizer and configs: the graphs' folder, or the one above it
    data_name: str | None = None  # if the host looks for the data file by name

    @property
    def main(self) -> Path:
        """The graph that arrives last, and that the recipe and the journal are named after."""
        return next(iter(self.graphs.values()))

    @property
    def names(self) -> dict[str, str]:
        return {role: path.name for role, path in self.graphs.items()}

    def unwritten_store(self, *, counting: bool = False) -> SharedStore:
        """With no file, it counts the data's bytes. For a result in memory, it keeps all inline."""
        name = self.data_name or usual_data_path(*self.graphs.values()).name
        return SharedStore(name if counting or self.path else None)

    def staged_root(self, scratch: Path) -> Path:
        """Where the files for `root` go, given the scratch folder that `staged` yields."""
        return scratch if self.root == self.main.parent else scratch.parent

    @contextmanager
    def staged(self) -> Iterator[tuple[Path, SharedStore]]:
        """A scratch folder and a store in it, which are moved into place if the block succeeds."""
        names = list(self.names.values())
        with staged_graphs(
            self.main.parent, names, self.inputs, root=self.root, data_name=self.data_name
        ) as staging:
            yield staging


def choose_destination(
    bundle: Bundle, output: PathLike | None, inputs: Sequence[Path], host: str | None = None
) -> Destination:
    """Refusals come here, before the work. By default, a `host` gets a folder of its name."""
    if output is not None and not os.fspath(output):
        raise InputError("the output's path is empty")
    if host and output is None and bundle.path and bundle.is_single:
        output = f"{bundle.path.with_name(host)}/"
    if host == "web" and output is not None:
        return _web_destination(output, inputs)
    if bundle.is_single:
        path = _output_file(bundle.path, output)
        graphs = dict.fromkeys(bundle.graphs, path or Path("model.onnx"))
    else:
        path = _output_folder(bundle, output)
        graphs = {
            role: path / model.path.name for role, model in bundle.graphs.items() if model.path
        }
        check_no_other_graphs(path, [graph.name for graph in graphs.values()])
    if path:
        check_graph_paths(list(graphs.values()), inputs)
    return Destination(path, graphs, inputs, next(iter(graphs.values())).parent)


def _web_destination(output: PathLike, inputs: Sequence[Path]) -> Destination:
    if not _names_folder(output):
        raise InputError(f"--for web names the files itself, so {output} must be a folder")
    graph = Path(output) / web.GRAPH
    check_graph_paths([graph], inputs)
    check_outputs([fixed_data_path(web.DATA, graph)], inputs)
    return Destination(graph, {MODEL: graph}, inputs, Path(output), web.DATA)


def _output_file(source: Path | None, output: PathLike | None) -> Path | None:
    name = (source.stem if source else "model") + REWRITTEN_SUFFIX
    if output is None:
        return source.with_name(name) if source else None
    return Path(output) / name if _names_folder(output) else Path(output)


def _output_folder(bundle: Bundle, output: PathLike | None) -> Path:
    if output is None:
        assert bundle.path is not None
        return bundle.path / _DEFAULT_FOLDER
    if not _names_folder(output):
        raise InputError(f"the model is several files, so {output} must be a folder")
    return Path(output)


def _names_folder(output: PathLike) -> bool:
    """A new name is a folder's, such as `int4` or `qwen2.5`, unless it has a model's suffix."""
    path = Path(output)
    if path.is_dir() or os.fspath(output).endswith(("/", os.sep)):
        return True
    return not path.exists() and not is_model_name(path)


def stage_recipe(recipe: str, destination: Destination, scratch: Path) -> Path:
    """Returns where it will be."""
    place = _recipe_path(destination.main, destination.inputs)
    (scratch / place.name).write_bytes(stamped(recipe).encode())
    return place


def _recipe_path(model: Path, inputs: Sequence[Path]) -> Path:
    def is_free(path: Path) -> bool:
        return not path.exists() or (is_untouched(path) and not is_among(path, inputs))

    usual = model.with_suffix(".recipe.toml")
    chosen = free_name(usual, is_free)
    if chosen != usual:
        warn(f"kept {usual}, which may hold your own work: the new recipe is {chosen.name}")
    return chosen
