"""How `onnxq rewrite` scales: time and peak private memory as bytes and nodes grow tenfold.

Linux only. Needs about 8 GB of disk in the folder that it is given.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import onnx
from onnx import TensorProto, helper

from onnxq.graph.storage import Extent, point_at


def write_chain(path: Path, layers: int, width: int, fillers: int = 0) -> None:
    """A chain of MatMuls with external weights, each followed by so many Relu nodes."""
    rng = np.random.default_rng(0)
    base = rng.standard_normal((width, width), np.float32) / np.float32(width**0.5)
    nodes, weights, value = [], [], "x"
    with path.with_suffix(".bin").open("wb") as data:
        for layer in range(layers):
            weight = TensorProto(name=f"w{layer}", data_type=TensorProto.FLOAT, dims=base.shape)
            point_at(weight, Extent(path.with_suffix(".bin").name, data.tell(), base.nbytes))
            data.write(np.roll(base, layer, axis=0).data)
            weights.append(weight)
            for op, extra in [("MatMul", [weight.name])] + [("Relu", [])] * fillers:
                nodes.append(helper.make_node(op, [value, *extra], [f"t{len(nodes)}"]))
                value = nodes[-1].output[0]
    x, y = (helper.make_tensor_value_info(n, TensorProto.FLOAT, ["m", width]) for n in ("x", value))
    graph = helper.make_graph(nodes, "chain", [x], [y], weights)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=10)
    onnx.save(model, path)


def memory(pid: int) -> list[int]:
    """Private bytes now, and the most that have been resident, mapped files included."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return [
        sum(int(line.split()[1]) * 1024 for line in lines if line.startswith(field))
        for field in ("RssAnon:", "VmHWM:")
    ]


def run_command(title: str, *arguments: object, end: str = "\n") -> float:
    """Run an onnxq command, print its time and peak memory, and return its seconds."""
    command = [sys.executable, "-m", "onnxq", *map(str, arguments)]
    started, cpu, peak = time.perf_counter(), os.times().children_user, np.zeros(2)
    process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL)
    while process.poll() is None:
        peak = np.maximum(peak, memory(process.pid))
        time.sleep(0.01)
    seconds, cpu = time.perf_counter() - started, os.times().children_user - cpu
    if process.returncode:
        sys.exit(f"{title}: the command failed")
    sizes = "{:7.0f} MB private {:7.0f} MB resident".format(*peak / 1e6)
    print(f"{title:24}{seconds:7.1f} s {cpu:7.1f} CPU s {sizes}", end=end)
    return seconds


def measure(title: str, model: Path, *options: object) -> float:
    seconds = run_command(
        title, "rewrite", model, "-o", model.with_name("out.onnx"), *options, end=""
    )
    size = sum(file.stat().st_size for file in model.parent.glob("out.onnx*"))
    print(f" {size / 1e6:8.0f} MB written", flush=True)
    return seconds


def check_output(path: Path, width: int) -> None:
    import onnxq

    (y,) = onnxq.session(path).run(None, {"x": np.ones((1, width), np.float32)})
    print(
        f"  it loads and runs; its output is {'finite' if np.isfinite(y).all() else 'NOT finite'}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, help="for the temporary models")
    with tempfile.TemporaryDirectory(dir=parser.parse_args().folder) as folder:
        model = Path(folder, "model.onnx")
        times = []
        for layers in (1_000, 10_000):
            write_chain(model, layers, 64, fillers=9)
            times.append(measure(f"{10 * layers:,} nodes", model))
        print(f"  10× the nodes take {times[1] / times[0]:.1f}× the time")
        for width in (1296, 4096):
            write_chain(model, 64, width)
            times.append(measure(f"{64 * 4 * width**2 / 1e9:.2f} GB", model))
        print(f"  10× the bytes take {times[3] / times[2]:.1f}× the time")
        measure("half of it left float", model, "--exclude", "weight:w*[02468]", "--method", "rtn")
        check_output(model.with_name("out.onnx"), 4096)


if __name__ == "__main__":
    main()
