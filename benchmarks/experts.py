"""Time a rewritten layer of experts against ONNX Runtime's QMoE, on the same codes.

Both times include the router, and every run has new tokens, so that it reads other experts.
"""

import itertools
import statistics
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from cpu_sessions import median_ratio, session_of, time_in_turns
from onnx import helper, numpy_helper
from store import THREADS, Store, Table

import onnxq
from onnxq.graph import load

HIDDEN, INNER = 1024, 512  # as in Granite 3.1 1B-A400M, which chooses 8 of 32
# Experts, and how many of them a token chooses.
LAYERS = ((32, 8), (128, 8))
TOKENS = (1, 8, 512)
SECONDS = 3  # for each row


def moe_node(op: str, weights: list[str], choices: int, **attributes: object) -> onnx.NodeProto:
    attributes |= {"activation_type": "swiglu", "swiglu_fusion": 1, "normalize_routing_weights": 1}
    inputs = ["x", "logits", *weights]
    return helper.make_node(op, inputs, ["y"], domain="com.microsoft", k=choices, **attributes)


def save_float_layer(experts: int, choices: int, path: Path) -> None:
    rng = np.random.default_rng(0)
    shapes = {
        "router": (HIDDEN, experts),
        "up": (experts, 2 * INNER, HIDDEN),
        "down": (experts, HIDDEN, INNER),
    }
    nodes = [helper.make_node("MatMul", ["x", "router"], ["logits"])]
    nodes.append(moe_node("MoE", ["up", "", "down"], choices))
    x, y = (helper.make_tensor_value_info(n, onnx.TensorProto.FLOAT, ["t", HIDDEN]) for n in "xy")
    opsets = [helper.make_opsetid("", 21), helper.make_opsetid("com.microsoft", 1)]
    model = helper.make_model(helper.make_graph(nodes, "layer", [x], [y]), opset_imports=opsets)
    for name, shape in shapes.items():
        values = (rng.random(shape, np.float32) - 0.5) / 8
        model.graph.initializer.append(numpy_helper.from_array(values, name))
    onnx.save(model, path, save_as_external_data=True, location=f"{path.name}.data")


def graph_of(path: Path) -> onnx.GraphProto:
    return onnx.load(path, load_external_data=False).graph


def bare_qmoe(path: Path, choices: int) -> onnx.GraphProto:
    """The `ort` target's graph with QMoE doing its own routing, which is its fastest form."""
    model = load(path)
    (written,) = (node for node in model.nodes() if node.op == "QMoE")
    kept = ("expert_weight_bits", "block_size", "weights_prepacked", "accuracy_level")
    weights = [tensor.name for tensor in written.inputs[2:13]]
    bare = moe_node("QMoE", weights, choices, **{name: written.attrs[name] for name in kept})
    graph = graph_of(path)
    needed = [node for node in graph.node if {*node.output} & {"logits", *weights}]
    read = {name for node in (*needed, bare) for name in node.input}
    constants = [tensor for tensor in graph.initializer if tensor.name in read]
    return helper.make_graph([*needed, bare], "bare", graph.input, graph.output, constants)


def fresh_runs(session: object, tokens: int) -> Callable[[], object]:
    rng = np.random.default_rng(tokens)
    batches = itertools.cycle(rng.standard_normal((1024 // tokens, tokens, HIDDEN), np.float32))
    # Several short runs make a turn, so that the threads are awake as they are within a model.
    return lambda: [session.run(None, {"x": next(batches)}) for _ in range(runs_in_a_turn(tokens))]


def runs_in_a_turn(tokens: int) -> int:
    return max(32 // tokens, 1)


def layer_folder(store: Store, experts: int, choices: int) -> Path:
    def write(folder: Path) -> None:
        save_float_layer(experts, choices, source := folder / "float.onnx")
        for target in ("onnxq", "ort"):
            output = folder / f"{target}.onnx"
            onnxq.rewrite(source, output, method="rtn", bits=4, check=False, target=target)

    return store.made(f"experts/{choices}-of-{experts}", write)


def layer_rows(store: Store, experts: int, choices: int, quick: bool) -> Table:
    folder, rows = layer_folder(store, experts, choices), []
    graphs = (graph_of(folder / "onnxq.onnx"), bare_qmoe(folder / "ort.onnx", choices))
    sessions = [session_of(graph, THREADS, str(folder / "timed.onnx")) for graph in graphs]
    for tokens in TOKENS:
        runs = [fresh_runs(session, tokens) for session in sessions]
        actual, expected = (np.array(run()) for run in runs)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        if not error < 0.05:
            raise RuntimeError(f"the two differ by {error:.1%}")
        ours, theirs = time_in_turns(runs, 0 if quick else SECONDS)
        milliseconds = 1000 * statistics.median(ours) / runs_in_a_turn(tokens)
        cells = [f"{milliseconds:.2f} ms", f"{median_ratio(theirs, ours):.2f}×"]
        rows.append([f"{choices} of {experts}", str(tokens), *cells])
    return rows


def prepare(store: Store) -> None:
    for layer in LAYERS:
        layer_folder(store, *layer)


def tables(store: Store, quick: bool) -> dict[str, Table]:
    rows = [row for layer in LAYERS for row in layer_rows(store, *layer, quick)]
    return {"experts": [["Experts chosen", "Tokens", "A run", "Speed over `QMoE`"], *rows]}
