"""A product's case in each of the ways that the kernels can launch it."""

from onnxq.diagnosis import oracle
from onnxq.diagnosis.checking import verify
from onnxq.diagnosis.cuda_plans import forced_plan, list_plans
from onnxq.diagnosis.harness import Buffers, run_case
from onnxq.errors import CheckFailed


def plans_of(library, case, memory):
    with Buffers(case, memory) as buffers:
        return list_plans(library, buffers.op)


def check_every_plan(library, case, memory, *, judge=oracle.outputs, starting=""):
    """Those whose description starts so, of which there must be some."""
    plans = dict(enumerate(plans_of(library, case, memory)))
    chosen = {index: plan for index, plan in plans.items() if plan.startswith(starting)}
    assert chosen, plans
    right = set()  # many plans add in the same order, and judging is slower than they are
    for index, plan in chosen.items():
        try:
            with forced_plan(index):
                outputs = run_case(library, case, memory)
            if (bits := b"".join(output.tobytes() for output in outputs)) not in right:
                verify(case, outputs, device="cuda", judge=judge)
                right.add(bits)
        except CheckFailed as error:
            raise CheckFailed(f"{plan}, {case.name}: {error}") from error
