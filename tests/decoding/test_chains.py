"""A Chain gives the bits that its nodes give apart, and refuses wiring that is wrong."""

import copy
import itertools
from concurrent.futures import ThreadPoolExecutor
from random import Random

import numpy as np
import pytest
from onnx import TensorProto, helper, numpy_helper
from onnxruntime import OrtValue
from onnxruntime.capi import onnxruntime_pybind11_state as ort_errors

import onnxq
from onnxq.analysis.attention.form import INPUTS
from onnxq.decoding.chains import chain_nodes
from onnxq.quant import Packing

WIDTH, HEADS, HEAD_SIZE = 128, 4, 32
REFUSALS = (onnxq.InputError, ort_errors.InvalidArgument, ort_errors.Fail)


class Stack:
    """Decoder layers of our ops. `obstacles` is the chance of each thing that ends a chain."""

    def __init__(self, seed, layers=3, obstacles=0.0, dtype=np.float32):
        self.draw, self.random = Random(seed), np.random.default_rng(seed)
        self.obstacles, self.dtype = obstacles, np.dtype(dtype)
        self.nodes, self.weights, self.outputs = [], [], {}
        self.names = (f"t{i}" for i in itertools.count())
        self.shape = self.draw.choice([(1, 1), (1, 3), (2, 1), (2, 9)])
        self.feeds = {"x": self.normal(*self.shape, WIDTH)}
        x = "x"
        for _ in range(layers):
            x = self.layer(x)
        self.outputs[x] = self.dtype

    def normal(self, *shape, dtype=None):
        return self.random.normal(size=shape).astype(dtype or self.dtype)

    def meets_obstacle(self):
        return self.draw.random() < self.obstacles

    def node(self, op, inputs, count=1, domain="ai.onnxq", **attributes):
        outputs = list(itertools.islice(self.names, count))
        self.nodes.append(helper.make_node(op, inputs, outputs, domain=domain, **attributes))
        return outputs

    def matmul(self, a, k, n, residual="", count=1, **attributes):
        bits = self.draw.choice((4, 5, 8))
        codes = Packing(bits).pack(self.random.integers(0, 2**bits, (n, k), np.uint8))
        scales = self.normal(n, k // 32, dtype=np.float16) / 2**bits / 4
        for array in (codes.reshape(n, k // 32, -1), scales):
            self.weights.append(numpy_helper.from_array(array, next(self.names)))
        inputs = [a, self.weights[-2].name, self.weights[-1].name, "", "", residual]
        attributes |= {"K": k, "N": n, "block_size": 32, "bits": bits}
        first, *others = self.node("QuantMatMul", inputs, count, **attributes)
        if self.meets_obstacle():
            self.outputs[self.draw.choice([first, *others])] = self.dtype
        if self.meets_obstacle():
            (first,) = self.node("Neg", [first], domain="")
        return [first, *others]

    def layer(self, x):
        if self.draw.random() < 0.5:
            qkv = self.matmul(x, WIDTH, 3 * WIDTH, count=3, norm="rms", split=[WIDTH] * 3)
        else:
            qkv = [self.matmul(x, WIDTH, WIDTH, norm="rms")[0] for _ in range(3)]
        cache = {"cache": "float16"} if self.meets_obstacle() else {}
        cache_type = np.dtype(cache.get("cache", self.dtype))
        pasts = list(itertools.islice(self.names, 2))
        for past in pasts:
            self.feeds[past] = self.normal(self.shape[0], HEADS, 70, HEAD_SIZE, dtype=cache_type)
        heads = {"heads": HEADS, "kv_heads": HEADS, "head_size": HEAD_SIZE}
        mixed, *presents = self.node("Attention", [*qkv, *pasts], 3, causal=1, **heads, **cache)
        self.outputs |= dict.fromkeys(presents, cache_type)
        (x,) = self.matmul(mixed, WIDTH, WIDTH, x)
        (hidden,) = self.matmul(x, WIDTH, 8 * WIDTH, norm="rms", gate="silu")
        return self.matmul(hidden, 4 * WIDTH, WIDTH, x)[0]

    def model(self, chained):
        def ports(types):
            return [
                helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(dtype), None)
                for name, dtype in types.items()
            ]

        inputs = ports({name: array.dtype for name, array in self.feeds.items()})
        graph = helper.make_graph(self.nodes, "stack", inputs, ports(self.outputs), self.weights)
        if chained:
            chain_nodes(graph)
        opsets = [helper.make_opsetid("", 21), helper.make_opsetid("ai.onnxq", 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=10)

    def run(self, model, threads=1):
        return onnxq.session(model, threads=threads).run(None, self.feeds)


def assert_same_bits(got, expected):
    assert all(np.isfinite(array).all() for array in expected)
    assert [array.tobytes() for array in got] == [array.tobytes() for array in expected]


@pytest.mark.parametrize("seed", range(24))
def test_chains_change_no_bit(seed):
    stack = Stack(seed, obstacles=seed % 3 / 10, dtype=np.float16 if seed % 4 == 0 else np.float32)
    chained = stack.model(chained=True)
    if not stack.obstacles:
        assert [node.op_type for node in chained.graph.node] == ["Chain"]
    expected = stack.run(stack.model(chained=False))
    assert_same_bits(stack.run(chained, threads=(1, 2, 5)[seed // 3 % 3]), expected)


def test_runs_of_one_session_may_overlap():
    stack = Stack(0)
    expected = stack.run(stack.model(chained=False))
    session = onnxq.session(stack.model(chained=True), threads=3)
    with ThreadPoolExecutor(4) as pool:
        for got in pool.map(lambda _: session.run(None, stack.feeds), range(40)):
            assert_same_bits(got, expected)


class Bound:
    """A session whose inputs and outputs stay where they are, as a decoding step's do."""

    def __init__(self, stack):
        self.session = onnxq.session(stack.model(chained=True), threads=2)
        self.names, self.binding = list(stack.outputs), self.session.io_binding()

    def run(self, feeds, outputs):
        for bind, arrays in (
            (self.binding.bind_ortvalue_input, feeds.items()),
            (self.binding.bind_ortvalue_output, zip(self.names, outputs, strict=True)),
        ):
            for name, array in arrays:
                bind(name, OrtValue.ortvalue_from_numpy(array))
        self.session.run_with_iobinding(self.binding)
        return outputs


@pytest.mark.parametrize("seed", range(4))
def test_a_run_takes_nothing_stale_from_the_last(seed):
    stack = Stack(seed, layers=2)
    apart, chained = onnxq.session(stack.model(chained=False)), Bound(stack)
    feeds, outputs = stack.feeds, apart.run(None, stack.feeds)
    past, left_behind = list(feeds)[-1], []

    def with_new_values():
        for array in feeds.values():
            array[...] = stack.normal(*array.shape)

    def with_an_input_moved():
        left_behind.append(feeds[past])
        feeds[past] = stack.normal(*feeds[past].shape)

    def with_an_output_moved():
        at = stack.draw.randrange(len(outputs))
        left_behind.append(outputs[at])
        outputs[at] = np.zeros_like(outputs[at])

    def with_a_shorter_past_in_the_same_place():
        def shorter(array):
            batch, heads, slots, width = array.shape
            return np.ndarray((batch, heads, slots - 1, width), array.dtype, array)

        feeds.update({name: shorter(array) for name, array in feeds.items() if array.ndim == 4})
        outputs[:-1] = map(shorter, outputs[:-1])

    changes = (
        with_new_values,
        with_an_input_moved,
        with_an_output_moved,
        with_a_shorter_past_in_the_same_place,
    )
    for change in stack.draw.sample(3 * changes, 12):
        change()
        assert_same_bits(chained.run(feeds, outputs), apart.run(None, feeds))


def test_a_total_that_changes_in_place_is_read_again():
    stack = Stack(0, layers=1)
    attention = next(node for node in stack.nodes if node.op_type == "Attention")
    attention.input.extend([""] * (INPUTS.index("total") - len(attention.input)) + ["total"])
    total = stack.feeds["total"] = np.array([40], np.int32)
    apart, chained = onnxq.session(stack.model(chained=False)), Bound(stack)
    outputs = apart.run(None, stack.feeds)
    for total[0] in (40, 50, 30):
        assert_same_bits(chained.run(stack.feeds, outputs), apart.run(None, stack.feeds))


def test_nodes_out_of_order_still_run():
    stack = Stack(4)
    expected = stack.run(stack.model(chained=False))
    stack.nodes = stack.nodes[4:] + stack.nodes[:4]
    assert_same_bits(stack.run(stack.model(chained=True)), expected)


def test_a_value_that_a_subgraph_reads_is_kept():
    stack = Stack(1, layers=1)
    inner = stack.nodes[-2].output[0]
    result = helper.make_tensor_value_info("copy", TensorProto.FLOAT, None)
    branch = helper.make_graph([helper.make_node("Identity", [inner], ["copy"])], "b", [], [result])
    stack.feeds["choice"] = np.array(True)
    (chosen,) = stack.node("If", ["choice"], domain="", then_branch=branch, else_branch=branch)
    stack.outputs[chosen] = stack.dtype
    assert_same_bits(stack.run(stack.model(chained=True)), stack.run(stack.model(chained=False)))


def test_an_error_in_a_link_names_its_cause_and_the_session_lives_on():
    stack = Stack(2)
    session = onnxq.session(stack.model(chained=True), threads=2)
    last_past = list(stack.feeds)[-1]
    with pytest.raises(REFUSALS, match="past_value has the shape"):
        session.run(None, stack.feeds | {last_past: stack.feeds[last_past][:, :, :5]})
    assert_same_bits(session.run(None, stack.feeds), stack.run(stack.model(chained=False)))


def test_wrong_wiring_is_refused_or_runs_but_never_crashes():
    stack, draw, refused = Stack(3, layers=2), Random(0), 0
    whole = stack.model(chained=True)
    for _ in range(150):
        model = copy.deepcopy(whole)
        lists = [each for each in model.graph.node[0].attribute if each.ints]
        numbers = draw.choice(lists).ints
        numbers[draw.randrange(len(numbers))] = draw.choice((draw.randrange(-2, 60), 2**40))
        try:
            stack.run(model)
        except REFUSALS:
            refused += 1
    assert refused > 100
