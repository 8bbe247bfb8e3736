"""Seeded random graphs: every product is quantized, and the result computes the same."""

import numpy as np
import pytest
from onnx import TensorProto, numpy_helper

from onnxq.graph import storage
from tests import graphs
from tests.graphs import LOSSLESS, TARGETS, node, normal, ternary

ROWS, WIDTHS = 3, (64, 40, 75, 128)


class Generator:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.constants = {"once": 1}
        self.count = 0

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def add(self, nodes, op, *inputs, **attributes):
        self.count += 1
        nodes.append(node(op, inputs, [f"t{self.count}"], **attributes))
        return f"t{self.count}"

    def weight(self, nodes, rows, columns):
        """A [rows, columns] operand, often one that is in use already, maybe transposed."""
        flip = self.pick([False, True])
        shape = (columns, rows) if flip else (rows, columns)
        values = ternary(*shape, seed=self.pick([0, 1]))
        if self.rng.random() < 0.2:
            name = self.add(nodes, "Constant", value=numpy_helper.from_array(values))
        else:
            name = f"w{shape}"
            self.constants.setdefault(name, values)
        name = self.add(nodes, "Identity", name) if self.rng.random() < 0.3 else name
        return self.add(nodes, "Transpose", name) if flip else name

    def product(self, nodes, x, k, n, depth):
        form = self.pick(["matmul", "gemm", "left", "biased", "nested"][: 5 if depth < 2 else 4])
        if form == "nested":
            return self.pick([self.branch, self.loop, self.scan])(nodes, x, k, n, depth + 1)
        if form == "left":
            y = self.add(nodes, "MatMul", self.weight(nodes, n, k), self.add(nodes, "Transpose", x))
            return self.add(nodes, "Transpose", y)
        bias = f"b{n}"
        self.constants[bias] = normal(n)
        if form == "gemm":
            alpha = self.pick([1.0, -0.5])
            return self.add(nodes, "Gemm", x, self.weight(nodes, n, k), bias, transB=1, alpha=alpha)
        y = self.add(nodes, "MatMul", x, self.weight(nodes, k, n))
        return self.add(nodes, "Add", y, bias) if form == "biased" else y

    def branch(self, nodes, x, k, n, depth):
        branches = {}
        for name in ("then_branch", "else_branch"):
            inner = []
            branches[name] = graphs.graph(inner, outputs=[self.product(inner, x, k, n, depth)])
        return self.add(nodes, "If", "flag", **branches)

    def loop(self, nodes, x, k, n, depth):
        inner, ports = [], {f"i{self.count}": np.array(0), f"go{self.count}": np.array(True)}
        again = self.add(inner, "Identity", list(ports)[1])
        body = graphs.graph(inner, ports, outputs=[again, self.product(inner, x, k, n, depth)])
        body.output[0].type.tensor_type.elem_type = TensorProto.BOOL
        return self.only_step(nodes, self.add(nodes, "Loop", "once", "", body=body), n)

    def scan(self, nodes, x, k, n, depth):
        inner, steps = [], self.add(nodes, "Reshape", x, self.shape(1, ROWS, k))
        port = f"step{self.count}"
        output = self.product(inner, port, k, n, depth)
        body = graphs.graph(inner, {port: normal(ROWS, k)}, outputs=[output])
        return self.only_step(
            nodes, self.add(nodes, "Scan", steps, body=body, num_scan_inputs=1), n
        )

    def only_step(self, nodes, steps, n):
        return self.add(nodes, "Reshape", steps, self.shape(ROWS, n))

    def shape(self, *sizes):
        self.constants[f"shape{sizes}"] = sizes
        return f"shape{sizes}"

    def model(self, feeds):
        nodes, values = [], [("x", WIDTHS[0])]
        for _ in range(self.rng.integers(1, 9)):
            (x, k), n = self.pick(values), self.pick(WIDTHS)
            values.append((self.product(nodes, x, k, n, 0), n))
            if self.rng.random() < 0.5:
                values.append((self.add(nodes, self.pick(["Tanh", "Softmax"]), values[-1][0]), n))
        outputs = [name for name, _ in values[1:-1] if self.rng.random() < 0.5] + [values[-1][0]]
        has_loop = any(n.op_type == "Loop" for n in storage.all_nodes(nodes))
        opset = self.pick([11, 13, 18, 22] + ([] if has_loop else [9]))  # at 9 it needs a state
        return graphs.model(nodes, feeds, self.constants, outputs, opset=opset)


@pytest.mark.parametrize("seed", range(90))
def test_generated_graph(seed, tmp_path):
    feeds = {"x": normal(ROWS, WIDTHS[0], seed=seed), "flag": np.array(bool(seed % 2))}
    generator = Generator(seed)
    original = generator.model(feeds)
    (tmp_path / "m.onnx").write_bytes(original.SerializeToString())
    options = {"target": TARGETS[seed % 3], "block_size": generator.pick([32, 16, 128, "channel"])}
    if options["target"] != "qdq":
        options["compute"] = generator.pick(["int8", "float"])
    summary = graphs.rewrite(tmp_path, **options, **LOSSLESS)
    assert not graphs.large_floats(summary.model)
    assert summary.model.graph.output == original.graph.output
    tolerance = 0.03 if options.get("compute") == "int8" else 1e-5
    graphs.assert_runs_alike(original, summary.model, feeds, tolerance, graphs.LEVELS)
