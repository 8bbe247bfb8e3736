"""Weights a second through `onnxq.quantize`, for each method, interleaved."""

import statistics
import time

import numpy as np

import onnxq

ROUNDS = 5
CASES = {
    "search (default)": {},
    "search, symmetric": {"symmetric": True},
    "search, block 128": {"block_size": 128},
    "search, per channel": {"block_size": "channel"},
    "search, per tensor": {"block_size": "tensor"},
    "rtn": {"method": "rtn"},
}


def main() -> None:
    weight = np.random.default_rng(0).standard_t(8, (4096, 4096)).astype(np.float32)
    seconds: dict[str, list[float]] = {name: [] for name in CASES}
    errors = {}
    for _ in range(ROUNDS):
        for name, options in CASES.items():
            started = time.perf_counter()
            result = onnxq.quantize(weight, **options)
            seconds[name].append(time.perf_counter() - started)
            errors[name] = result.statistics()["relative_error"]
    for name, times in seconds.items():
        rate = weight.size / statistics.median(times) / 1e6
        print(f"{name:22}{rate:6.0f} M weights/s   relative error {errors[name]:.4f}")


if __name__ == "__main__":
    main()
