"""Time Attention against ONNX Runtime's GroupQueryAttention, both with RoPE and a cache in place.

    python benchmarks/cpu_attention.py [--heads 9 3 64] [--threads 2]

A graph holds a model's worth of layers, each with a cache of its own. Theirs is float32.
"""

import argparse
import statistics
import tempfile
from collections.abc import Callable
from functools import partial

import numpy as np
import onnx
from cpu_sessions import median_ratio, session_of, time_in_turns
from onnx import helper, numpy_helper
from onnxruntime import OrtValue

import onnxq
from onnxq.diagnosis.attention.rows import write_rows
from onnxq.running.binding import Library

# New tokens, and the tokens before them.
STEPS = ((1, 128), (1, 2048), (128, 0), (256, 1792))
CACHES = ("float32", "float16", "int8")
SLOTS = max(map(sum, STEPS))


def layer(index: int, heads: list[int], cache: str | None) -> onnx.NodeProto:
    """Without a type of cache, it is ONNX Runtime's node."""
    inputs = ["x", "", "", f"key{index}", f"value{index}"]
    outputs = [f"y{index}", f"present.key{index}", f"present.value{index}"]
    if cache is None:
        inputs += ["last", "total", "cos", "sin"]
        theirs: dict = {"num_heads": heads[0], "kv_num_heads": heads[1], "do_rotary": 1}
        return helper.make_node(
            "GroupQueryAttention", inputs, outputs, domain="com.microsoft", **theirs
        )
    inputs += ["", "", "cos", "sin", "", "", "", "last", "total"]
    ours: dict = dict(zip(("heads", "kv_heads", "head_size"), heads, strict=True))
    ours |= {"causal": 1, "cache": "" if cache == "float32" else cache}
    return helper.make_node("Attention", inputs, outputs, domain="ai.onnxq", **ours)


class Contender:
    def __init__(self, options: argparse.Namespace, cache: str | None, folder: str) -> None:
        _, kv_heads, size = options.heads
        rng, kind = np.random.default_rng(0), cache or "float32"
        rows = write_rows(rng.normal(size=(1, kv_heads, SLOTS, size)), kind).astype(kind)
        nodes = [layer(i, options.heads, cache) for i in range(options.layers)]
        pasts = [name for node in nodes for name in node.input[3:5]]
        self.caches = {name: OrtValue.ortvalue_from_numpy(rows.copy()) for name in pasts}
        self.results = [node.output[0] for node in nodes]
        angles = rng.uniform(0, 6, (SLOTS, size // 2)).astype(np.float32)
        tables = [numpy_helper.from_array(f(angles), f.__name__) for f in (np.cos, np.sin)]

        def ports(names: list[str], dtype: str) -> list[onnx.ValueInfoProto]:
            element = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
            return [helper.make_tensor_value_info(name, element, None) for name in names]

        inputs = ports(["x"], "float32") + ports(["last", "total"], "int32") + ports(pasts, kind)
        outputs = ports(self.results, "float32") + ports([f"present.{p}" for p in pasts], kind)
        graph = helper.make_graph(nodes, "benchmark", inputs, outputs, tables)
        self.session = session_of(graph, options.threads, f"{folder}/{cache}.onnx")

    def runner(self, x: np.ndarray, context: int) -> Callable[[], object]:
        total = context + x.shape[1]
        self.feeds = {
            "x": x,
            "last": np.array([total - 1], np.int32),
            "total": np.array(total, np.int32),
        }
        binding = self.session.io_binding()
        for name, values in self.feeds.items():
            binding.bind_cpu_input(name, values)
        for name, value in self.caches.items():
            binding.bind_ortvalue_input(name, value)
            binding.bind_ortvalue_output(f"present.{name}", value)
        for name in self.results:
            binding.bind_output(name)
        return partial(self.session.run_with_iobinding, binding)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    shape = ("QUERY", "KV", "SIZE")
    parser.add_argument("--heads", type=int, nargs=3, default=[9, 3, 64], metavar=shape)
    parser.add_argument("--layers", type=int, default=30)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--seconds", type=float, default=2, help="for each line")
    options = parser.parse_args()
    heads, kv_heads, size = options.heads
    print(f"{Library(onnxq.library_path()).instruction_set()}, {options.threads} threads")
    print("tokens  context  GroupQueryAttention µs   speed with a cache of", *CACHES)
    with tempfile.TemporaryDirectory() as folder:
        contenders = [Contender(options, cache, folder) for cache in (None, *CACHES)]
    for tokens, context in STEPS:
        x = np.random.default_rng(1).normal(size=(1, tokens, (heads + 2 * kv_heads) * size))
        runs = [contender.runner(x.astype(np.float32), context) for contender in contenders]
        theirs, *ours = time_in_turns(runs, options.seconds)
        ratios = "".join(f"{median_ratio(theirs, times):7.2f}" for times in ours)
        each = statistics.median(theirs) / options.layers * 1e6
        print(f"{tokens:6} {context:8} {each:23.1f} {ratios:>45}", flush=True)


if __name__ == "__main__":
    main()
