"""Run the CUDA cases in a process of their own, as a sanitizer needs. Exits 1 if any is wrong.

python -m tests.cuda.run_cases LIBRARY [--only TEXT] [--every N] [--from I]
"""

import argparse
import sys
from importlib.util import find_spec

from onnxq.diagnosis import checking, oracle
from onnxq.diagnosis.cases import all_cases
from onnxq.diagnosis.cuda_cases import planned_cases, routed_cases, split_cases
from onnxq.diagnosis.cuda_plans import check_every_plan
from onnxq.diagnosis.harness import Host, check_case
from onnxq.errors import CheckFailed
from onnxq.running.binding import Library
from onnxq.running.driver import Gpu


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("library")
    parser.add_argument("--only", default="", help="run the cases whose name holds this")
    parser.add_argument("--every", type=int, default=1, help="run one case in N")
    parser.add_argument("--from", type=int, default=0, dest="first", help="the first of those")
    parser.add_argument("--first-plan", action="store_true", help="try no other for any case")
    parser.add_argument("--torch", action="store_true", help="judge by torch rather than numpy")
    options = parser.parse_args()

    library = Library(options.library)
    memory = Host("cuda") if library.cuda_architectures() == ["emulated"] else Gpu()
    judge = checking.torch_outputs if options.torch else oracle.outputs
    cases = [(check_case, case) for case in (*all_cases(), *split_cases(), *routed_cases())]
    check_planned = check_case if options.first_plan else check_every_plan
    cases += [(check_planned, case) for case in planned_cases()]
    cases = [(check, case) for check, case in cases if options.only in case.name]
    cases = cases[options.first :: options.every]
    failures = 0
    for check, case in cases:
        try:
            check(library, case, memory, judge=judge)
        except CheckFailed as error:
            failures += 1
            print(error, flush=True)
    print(f"{len(cases) - failures} of {len(cases)} cases are right")

    with_turbomind = not options.only and options.first == 0
    if with_turbomind and find_spec("ml_dtypes"):
        from tests.cuda.turbomind import TURBOMIND_SHAPES, check_turbomind

        for shape in TURBOMIND_SHAPES:
            check_turbomind(library, memory, *shape)
        print("the TurboMind operations are right")
    elif with_turbomind:
        print("skipped the TurboMind operations: onnxq.layouts needs ml_dtypes")
    return 1 if failures or not cases else 0


if __name__ == "__main__":
    sys.exit(main())
