"""Time QuantizeDequantize against per-token int8 rounding written in standard ONNX nodes.

    python benchmarks/cpu_rounding.py [CASE ...] [--threads 2]

The first case does the same arithmetic as those nodes, and the script checks that the two agree.
The other cases show what each option costs against the same yardstick.
"""

import argparse
import statistics
import tempfile

import numpy as np
import onnx
from cpu_sessions import bound_run, median_ratio, open_session, time_in_turns
from onnx import helper, numpy_helper

CASES: dict[str, dict] = {
    "token": {},
    "asymmetric": {"asymmetric": 1},
    "group32": {"scope": "group", "group_size": 32},
    "group128": {"scope": "group", "group_size": 128},
    "tensor": {"scope": "tensor"},
    "e4m3": {"format": "e4m3"},
    "deepspeed": {"grid": "deepspeed"},
    "stochastic": {"stochastic": 1},
}


def standard_graph() -> tuple[list[onnx.NodeProto], list[onnx.TensorProto]]:
    """The shortest spelling: it has no clamp, and no guard against a row of zeros."""
    nodes = [
        helper.make_node("Abs", ["x"], ["sizes"]),
        helper.make_node("ReduceMax", ["sizes", "last_axis"], ["largest"]),
        helper.make_node("Div", ["largest", "top_code"], ["step"]),
        helper.make_node("Div", ["x", "step"], ["scaled"]),
        helper.make_node("Round", ["scaled"], ["codes"]),
        helper.make_node("Mul", ["codes", "step"], ["y"]),
    ]
    constants = {"last_axis": np.array([-1]), "top_code": np.array(127, np.float32)}
    return nodes, [numpy_helper.from_array(value, name) for name, value in constants.items()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"all of: {', '.join(CASES)}")
    parser.add_argument("--shape", type=int, nargs=2, default=(2048, 4096))
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=1, help="for each line")
    options = parser.parse_args()
    if unknown := set(options.cases) - set(CASES):
        parser.error(f"there is no case {min(unknown)}")
    x = np.random.default_rng(0).standard_normal(options.shape, np.float32)

    def runner(nodes, constants, y):
        with tempfile.TemporaryDirectory() as folder:
            session = open_session(
                nodes, constants, ["y"], x.dtype, options.threads, f"{folder}/m.onnx"
            )
        return bound_run(session, x, [y])

    ours, theirs = np.empty_like(x), np.empty_like(x)
    standard = runner(*standard_graph(), theirs)
    print("case        onnxq ms  standard  ratio")
    for name in options.cases or CASES:
        node = helper.make_node(
            "QuantizeDequantize", ["x"], ["y"], domain="ai.onnxq", **CASES[name]
        )
        times = time_in_turns([runner([node], [], ours), standard], options.seconds)
        if name == "token":
            np.testing.assert_array_equal(ours, theirs)
        our_time, their_time = (1e3 * statistics.median(each) for each in times)
        print(
            f"{name:11} {our_time:8.2f} {their_time:9.2f} {median_ratio(times[1], times[0]):6.2f}",
            flush=True,
        )


if __name__ == "__main__":
    main()
