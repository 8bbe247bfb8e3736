"""Run the checks that `onnxq doctor` runs on one kernel set of ONNXQ_LIBRARY. Exits 1 if any fails.

Without onnxruntime-gpu it leaves out sessions and the decoding loop, and says so.
"""

import argparse
import sys
from collections import Counter
from importlib.util import find_spec

from onnxq.running import cuda_trial, runtime
from tests.cuda import pretend


def why_no_sessions(*packages):
    """None if CUDA sessions can be had, and those packages too."""
    if missing := [name for name in ("onnx", "onnxruntime", *packages) if not find_spec(name)]:
        return f"needs {', '.join(missing)}"
    return next(iter(runtime.cuda_obstacles()), None)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("kernels", choices=cuda_trial.KERNEL_SETS)
    parser.add_argument("--thorough", action="store_true", help="else as at the first use")
    options = parser.parse_args()
    pretend.install()
    if reason := why_no_sessions():
        print(f"left out sessions and the decoding loop: {reason}")
    results = cuda_trial.run_trial(
        runtime.library_path(), 0, options.kernels, thorough=options.thorough, sessions=not reason
    )
    passed = Counter(result.subject for result in results if not result.failure)
    print("passed:", ", ".join(f"{subject} {count}" for subject, count in passed.items()))
    failures = [result.failure for result in results if result.failure]
    for failure in failures:
        print("FAILED:", failure)
    return int(bool(failures))


if __name__ == "__main__":
    sys.exit(main())
