"""Seeded random graphs: every product is quantized, and the result computes the same."""

import numpy as np
import pytest
from onnx import numpy_helper

from tests import graphs
from tests.graphs import LOSSLESS, TARGETS, node, normal, ternary

WIDTHS = (40, 64, 75)


class Generator:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)
        self.constants = {"flag": bool(seed % 2)}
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
        form = self.pick(["matmul", "gemm", "left", "biased", "if" if depth < 2 else "matmul"])
        if form == "if":
            branches = {}
            for name in ("then_branch", "else_branch"):
                inner = []
                output = self.product(inner, x, k, n, depth + 1)
                branches[name] = graphs.graph(inner, outputs=[output])
            return self.add(nodes, "If", "flag", **branches)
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

    def model(self, feeds):
        nodes, values = [], [("x", WIDTHS[0])]
        for _ in range(self.rng.integers(1, 9)):
            (x, k), n = self.pick(values), self.pick(WIDTHS)
            values.append((self.product(nodes, x, k, n, 0), n))
            if self.rng.random() < 0.5:
                values.append((self.add(nodes, self.pick(["Tanh", "Softmax"]), values[-1][0]), n))
        outputs = [name for name, _ in values[1:-1] if self.rng.random() < 0.5] + [values[-1][0]]
        opset = self.pick([9, 11, 13, 18, 22])
        return graphs.model(nodes, feeds, self.constants, outputs, opset=opset)


@pytest.mark.parametrize("seed", range(120))
def test_generated_graph(seed, tmp_path):
    feeds = {"x": normal(3, WIDTHS[0], seed=seed)}
    original = Generator(seed).model(feeds)
    (tmp_path / "m.onnx").write_bytes(original.SerializeToString())
    block_size = [32, 16, 128, "channel"][seed % 4]
    summary = graphs.rewrite(tmp_path, target=TARGETS[seed % 3], block_size=block_size, **LOSSLESS)
    assert not graphs.large_floats(summary.model)
    assert summary.model.graph.output == original.graph.output
    graphs.assert_runs_alike(original, summary.model, feeds, 1e-5)
