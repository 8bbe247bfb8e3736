"""Time a rewritten layer of experts against ONNX Runtime's QMoE, on the same codes.

    python benchmarks/experts.py [--threads 2] [--model MODEL]

Both times include the router, and every run has new tokens, so that it reads other experts. With
--model, it also says how much of that model's rewritten file would stay float.
"""

import argparse
import itertools
import statistics
import tempfile
from collections.abc import Callable
from pathlib import Path

import numpy as np
import onnx
from cpu_sessions import median_ratio, session_of, time_in_turns
from onnx import helper, numpy_helper

import onnxq
from onnxq.graph import load

HIDDEN, INNER = 1024, 512  # as in Granite 3.1 1B-A400M, which chooses 8 of 32
# Experts, and how many of them a token chooses.
LAYERS = ((32, 8), (128, 8), (128, 2))
TOKENS = (1, 8, 512)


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


def report_layer(experts: int, choices: int, threads: int, seconds: float, folder: Path) -> None:
    source, ours, theirs = (folder / f"{name}.onnx" for name in ("float", "ours", "theirs"))
    save_float_layer(experts, choices, source)
    onnxq.rewrite(source, ours, method="rtn", bits=4, check=False)
    onnxq.rewrite(source, theirs, method="rtn", bits=4, check=False, target="ort")
    sessions = [
        session_of(graph_of(ours), threads, str(ours)),
        session_of(bare_qmoe(theirs, choices), threads, str(theirs)),
    ]
    for tokens in TOKENS:
        runs = [fresh_runs(session, tokens) for session in sessions]
        actual, expected = (np.array(run()) for run in runs)
        error = np.linalg.norm(actual - expected) / np.linalg.norm(expected)
        if not error < 0.05:
            raise SystemExit(f"the two differ by {error:.1%}")
        times = time_in_turns(runs, seconds)
        first, second = (1000 * statistics.median(t) / runs_in_a_turn(tokens) for t in times)
        ratio = median_ratio(times[1], times[0])
        print(f"| {choices} of {experts} | {tokens} | {first:.2f} | {second:.2f} | {ratio:.2f}× |")


def report_float_share(model: str) -> None:
    summary = onnxq.rewrite(model, bits=4, dry_run=True)
    left, size = sum(entry["bytes"] for entry in summary["skipped"]), summary["output_bytes"]
    print(f"{summary['input_bytes'] / 1e6:.0f} MB to {size / 1e6:.0f} MB, {left / size:.2%} float")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=3, help="for each row")
    parser.add_argument("--model", help="an exported mixture of experts")
    options = parser.parse_args()
    if options.model:
        report_float_share(options.model)
    print("| Experts chosen | Tokens | ExpertMatMul, ms | QMoE, ms | Speed-up |")
    print("| --- | ---: | ---: | ---: | ---: |")
    for experts, choices in LAYERS:
        with tempfile.TemporaryDirectory() as folder:
            report_layer(experts, choices, options.threads, options.seconds, Path(folder))


if __name__ == "__main__":
    main()
