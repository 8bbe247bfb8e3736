"""Random graphs that hold the patterns which a rewrite fuses, each in one of its spellings.

Weights lie on the 4-bit grid, so quantizing loses nothing and any error is a fusion's.
"""

import math
from collections import Counter

import numpy as np
from onnx import TensorProto, helper, numpy_helper

from onnxq.graph import routing
from onnxq.graph.ops import MICROSOFT
from tests.graphs import ternary

WIDTH, INNER, EXPERTS, CHOICES = 64, 32, 3, 2
BLOCKS = ("mlp", "gated_mlp", "siblings", "gemm", "experts", "gathered_experts")


class Planter:
    """Writes blocks from [*leading, WIDTH] to the same shape, and counts what should fuse."""

    def __init__(self, rng):
        self.rng = rng
        self.dtype = np.dtype(self.pick([np.float32, np.float32, np.float16]))
        self.element = helper.np_dtype_to_tensor_dtype(self.dtype)
        self.opset = self.pick([13, 17, 18, 20, 23])
        self.leading = self.pick([("batch", "tokens"), ("batch", "tokens"), ("tokens",)])
        self.rank = len(self.leading) + 1
        self.nodes, self.constants, self.count, self.layer = [], [], 0, 0
        self.expected = Counter()
        self.is_inferred = True  # until ONNX can no longer infer types and shapes
        self.is_exact = self.dtype == np.float32

    def model(self, blocks):
        x = "x"
        for name in blocks:
            block = getattr(self, name)
            x = self.in_subgraph(block, x) if self.chance(0.15) else block(x)
            self.layer += 1
        ports = [self.declare("x"), helper.make_tensor_value_info("flag", TensorProto.BOOL, [])]
        graph = helper.make_graph(self.nodes, "planted", ports, [self.declare(x, None)])
        graph.initializer.extend(self.constants)
        opsets = [helper.make_opsetid("", self.opset), helper.make_opsetid(MICROSOFT, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def pick(self, options):
        return options[self.rng.integers(len(options))]

    def chance(self, probability=0.5):
        return self.rng.random() < probability

    def declare(self, name, width=WIDTH):
        return helper.make_tensor_value_info(name, self.element, width and [*self.leading, width])

    def fresh_name(self):
        self.count += 1
        return f"t{self.count}"

    def outputs(self, op, count, *inputs, site=None, **attributes):
        """Python's floats among the inputs are constants of the model's type."""
        names = [x if isinstance(x, str) else self.constant(x) for x in inputs]
        domain, _, op = op.rpartition(".")
        results = [self.fresh_name() for _ in range(count)]
        self.nodes.append(helper.make_node(op, names, results, domain=domain, **attributes))
        if site:
            self.nodes[-1].metadata_props.add(key="onnxq.site", value=f"{site}@{self.layer}")
        return results

    def op(self, op, *inputs, **attributes):
        return self.outputs(op, 1, *inputs, **attributes)[0]

    def either_way(self, op, *operands):
        return self.op(op, *operands[:: self.pick([1, -1])])

    def constant(self, value):
        value = np.asarray(value)
        value = value.astype(self.dtype) if value.dtype == np.float64 else value
        self.constants.append(numpy_helper.from_array(value, self.fresh_name()))
        return self.constants[-1].name

    def weight(self, *shape):
        return self.constant(ternary(*shape, seed=self.count, dtype=self.dtype))

    def vector(self, width):
        return self.rng.standard_normal(width)

    def last_axis(self):
        return self.pick([-1, self.rank - 1]) if self.is_inferred else -1

    def linear(self, x, k, n, site):
        y = self.op("MatMul", x, self.weight(k, n), site=site)
        return self.either_way("Add", y, self.vector(n)) if self.chance() else y

    def mean(self, x):
        if self.opset < 18:
            return self.op("ReduceMean", x, axes=[self.last_axis()])
        return self.op("ReduceMean", x, [self.last_axis()])

    def norm(self, x):
        """Half of the time there is none, so that large values reach the activation functions."""
        if self.chance():
            return x
        self.expected["norm"] += 1
        gain, shift = self.vector(WIDTH), self.vector(WIDTH)
        forms = ["rms", "layer", "SimplifiedLayerNormalization", "skip"]
        form = self.pick(forms + ["LayerNormalization"] * (self.opset >= 17))
        self.is_inferred &= form in ("rms", "layer", "LayerNormalization")
        if form == "skip" and self.rank == 3:
            op = f"{MICROSOFT}.SkipLayerNormalization"
            y = self.op(op, x, self.op("Abs", x), gain, shift, epsilon=0.25)
            return self.op("Add", self.op("Mul", y, 0.5), 1.0) if self.chance() else y
        if form.endswith("Normalization"):
            vectors = [gain, shift][: 1 + (form == "LayerNormalization")]
            return self.op(form, x, *vectors, epsilon=0.25, axis=self.last_axis())
        y = self.in_float32(x, lambda wide, number: self.spelled_norm(wide, number, form))
        y = self.either_way("Mul", y, gain)
        return self.either_way("Add", y, shift) if self.chance() else y

    def spelled_norm(self, x, number, form):
        x = self.op("Sub", x, self.mean(x)) if form == "layer" else x
        squares = self.op("Mul", x, x) if self.chance() else self.op("Pow", x, number(2))
        variance = self.either_way("Add", self.mean(squares), number(0.25))
        if self.chance():
            return self.op("Div", x, self.op("Sqrt", variance))
        return self.either_way("Mul", x, self.op("Reciprocal", self.op("Sqrt", variance)))

    def in_float32(self, x, function):
        if self.dtype == np.float32 or not self.is_inferred or self.chance():
            return function(x, float)
        y = function(self.op("Cast", x, to=TensorProto.FLOAT), np.float32)
        return self.op("Cast", y, to=self.element)

    def function(self, x, names):
        return self.in_float32(x, getattr(self, self.pick(names)))

    def relu(self, x, number):
        op = self.pick(["Relu", "Max", "Clip"])
        return self.op(op, x) if op == "Relu" else self.op(op, x, number(0))

    def silu(self, x, number):
        return self.either_way("Mul", x, self.op("Sigmoid", x))

    def gelu(self, x, number):
        if self.opset >= 20 and self.chance():
            return self.op("Gelu", x, approximate=self.pick(["none", "tanh"]))
        if self.chance():
            curve = self.op("Erf", self.op("Div", x, number(math.sqrt(2))))
        else:
            cube = self.op("Mul", self.op("Pow", x, number(3)), number(0.044715))
            curve = self.op("Tanh", self.op("Mul", self.op("Add", x, cube), number(0.7978846)))
        factors = [x, number(0.5), self.op("Add", curve, number(1))]
        first, second, third = factors[:: self.pick([1, -1])]
        return self.op("Mul", self.op("Mul", first, second), third)

    def gate(self, gate, up):
        self.expected["gate"] += 1
        return self.either_way("Mul", self.function(gate, ["silu", "gelu"]), up)

    def halves(self, both, axis):
        form = self.pick(["split", "slices", "in turn", "chunk"])
        if form == "split":
            return self.outputs("Split", 2, both, [INNER, INNER], axis=axis)
        if form == "in turn":
            return [self.op("Slice", both, [start], [2**62], [axis], [2]) for start in (0, 1)]
        middle, end = [INNER], [2 * INNER]
        if form == "chunk":
            end = self.op("Gather", self.op("Shape", both), [axis])
            middle = self.op("Div", self.op("Add", end, [1]), [2])
        return [
            self.op("Slice", both, *bounds, [axis]) for bounds in (([0], middle), (middle, end))
        ]

    def back_to_stream(self, x, hidden):
        """The down projection and the residual, perhaps with a layer scale between them."""
        y = self.linear(hidden, INNER, WIDTH, "mlp_down")
        if self.chance(0.3):
            self.is_exact = False  # the scales are rounded to float16 again
            y = self.either_way("Mul", y, self.pick([0.5, 1 + self.rng.random(WIDTH)]))
        return self.either_way("Add", y, x)

    def mlp(self, x):
        normed = self.norm(x)
        hidden = self.linear(normed, WIDTH, INNER, "mlp_up")
        if self.chance(0.2):
            hidden = self.op("Reshape", hidden, [*[0] * len(self.leading), INNER])
        self.expected["activation"] += 1
        hidden = self.function(hidden, ["relu", "silu", "gelu"])
        return self.back_to_stream(self.pick([x, normed]), hidden)

    def gated_mlp(self, x):
        normed = self.norm(x)
        if self.chance():
            parts = [self.linear(normed, WIDTH, INNER, site) for site in ("mlp_gate", "mlp_up")]
        else:
            both = self.linear(normed, WIDTH, 2 * INNER, "mlp_gate_up")
            parts = self.halves(both, self.last_axis())[:: self.pick([1, -1])]
        return self.back_to_stream(x, self.gate(*parts))

    def siblings(self, x):
        normed = self.norm(x)
        q, k, v = (self.linear(normed, WIDTH, INNER, f"attn_{role}") for role in "qkv")
        self.expected["split"] += 1
        return self.back_to_stream(x, self.op("Sub", self.op("Max", q, k), v))

    def gemm(self, x):
        rows = self.op("Reshape", self.norm(x), [-1, WIDTH])
        on_left, trans_x, trans_w = self.chance(0.2), self.chance(0.2), self.chance()
        if on_left != trans_x:
            self.expected["norm"] = 0  # a Transpose lies between
            operand = self.op("Transpose", rows)
        else:
            self.expected["norm"] *= not trans_x
            operand = rows
        operands, flags = [operand, self.weight(WIDTH, WIDTH)], [int(trans_x), int(trans_w)]
        step = -1 if on_left else 1
        column = self.vector(WIDTH)[:, None] if on_left else self.vector(WIDTH)
        addend = self.pick(
            [[], [column], [0.75], [self.op("Transpose", rows) if on_left else rows]]
        )
        self.expected["norm"] *= not (addend and isinstance(addend[0], str))
        factors = {name: self.pick([1.0, 1.0, 1 / 64, -3.0]) for name in ("alpha", "beta")}
        attributes = dict(zip(("transA", "transB"), flags[::step], strict=True)) | factors
        y = self.op("Gemm", *operands[::step], *addend, site="other", **attributes)
        y = self.op("Transpose", y) if on_left else y
        self.is_inferred = False
        return self.op(
            "Reshape", y, self.op("Shape", x), **({"allowzero": 1} if self.opset > 13 else {})
        )

    def choices(self, x):
        """Scores that no rounding reorders, since they are the input's own values."""
        scores = self.op("Slice", x, [0], [EXPERTS], [-1])
        best, chosen = self.outputs("TopK", 2, scores, [CHOICES])
        return self.op("Sigmoid", best), chosen

    def experts(self, x):
        shares, chosen = self.choices("x")

        def project(a, n, k, per_choice):
            def multiply(expert, share):
                return self.op("MatMul", share, self.weight(k, n))

            stack = routing.Stack(EXPERTS, n, k)
            y = routing.routed_linear(self, a, chosen, stack, multiply, per_choice=per_choice)
            bias = self.rng.standard_normal((EXPERTS, n))
            return routing.with_bias(self, y, chosen, bias) if self.chance() else y

        gate, up = self.halves(project(x, 2 * INNER, WIDTH, False), self.pick([-1, self.rank]))
        if self.chance(0.3):
            gate, up = self.op("Min", gate, 7.0), self.op("Clip", up, -7.0, 7.0)
            gate = self.op("Mul", gate, self.op("Sigmoid", self.op("Mul", gate, 1.702)))
            hidden = self.op("Mul", gate, self.op("Add", up, 1.0))
        else:
            hidden = self.op("Mul", self.function(gate, ["silu", "silu", "gelu"]), up)
        if self.chance(0.2):
            shares = self.op("Slice", shares, [0], [1], [self.pick([0, -1])])  # they broadcast
        self.expected["experts"] += 2 if self.is_inferred else 0
        self.is_inferred = False
        y = routing.weighted_sum(self, project(hidden, WIDTH, INNER, True), shares)
        return self.op("Add", x, y)

    def gathered_experts(self, x):
        _, chosen = self.choices("x")
        matrices = self.op("Gather", self.weight(EXPERTS, WIDTH, WIDTH), chosen)
        each = self.op("MatMul", self.op("Unsqueeze", x, [-2, -3]), matrices)
        self.expected["experts"] += 1 if self.is_inferred else 0
        self.is_inferred = False
        return self.op("ReduceSum", each, [-2, -3], keepdims=0)

    def in_subgraph(self, block, x):
        """As the branch of an If or the body of a Loop, with the constants inside it or outside."""
        outer, start = self.nodes, len(self.constants)
        is_loop = self.chance()
        step, go, carried = (self.fresh_name() for _ in range(3))
        self.nodes, self.is_inferred = [], False
        body = helper.make_graph([], "body", [], [self.declare(block(carried if is_loop else x))])
        body.node.extend(self.nodes)
        self.nodes = outer
        if self.chance():
            body.initializer.extend(self.constants[start:])
            del self.constants[start:]
        if not is_loop:
            other = helper.make_graph([], "other", [], [self.declare(step)])
            other.node.append(helper.make_node("Identity", [x], [step]))
            return self.op("If", "flag", then_branch=body, else_branch=other)
        scalars = ((step, TensorProto.INT64), (go, TensorProto.BOOL))
        ports = [helper.make_tensor_value_info(name, element, []) for name, element in scalars]
        body.input.extend([*ports, self.declare(carried)])
        body.output.insert(0, ports[1])
        return self.op("Loop", 2, "flag", x, body=body)
