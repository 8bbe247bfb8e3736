"""The child process of `running.cuda_trial`: it runs the checks of one kernel set on one card.

It prints a line of JSON before each check and one after, so that the parent can name a check that
never ended.
"""

import faulthandler
import json
import math
import os
import sys
from collections.abc import Callable, Hashable, Iterator
from functools import partial
from typing import NamedTuple, NoReturn

from onnxq.diagnosis import cuda_cases, cuda_plans
from onnxq.diagnosis.case import Case
from onnxq.diagnosis.cases import all_cases, first_of_each, session_cases
from onnxq.diagnosis.cuda_plans import Plan, check_every_plan, check_plans, compiled_form
from onnxq.diagnosis.harness import check_case
from onnxq.running import runtime
from onnxq.running.binding import MOST_STEP_TOKENS, Library
from onnxq.running.cuda_trial import CAPTURE, OUT_OF_MEMORY, START, Trial
from onnxq.running.driver import Gpu


class Check(NamedTuple):
    subject: str  # an op, or another row of doctor's table
    name: str
    run: Callable[[], object]


def main() -> NoReturn:
    trial = Trial(**json.load(sys.stdin))
    report = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # so that what a library prints cannot pass for a result
    # Its thread ends the process even while this one waits in the driver.
    restart_watchdog = partial(faulthandler.dump_traceback_later, trial.seconds, exit=True)
    restart_watchdog()
    for check in checks(trial):
        print(json.dumps({"subject": check.subject, "name": check.name}), file=report)
        restart_watchdog()
        failure = _failure_of(check)
        print(json.dumps({"failure": failure}), file=report)
        if failure and (check.subject == START or not trial.thorough):
            break
    os._exit(0)  # after a fault, the driver's own clean-up may never return


def _failure_of(check: Check) -> str | None:
    try:
        check.run()
    except MemoryError as error:
        return f"{OUT_OF_MEMORY}: {error}"
    except Exception as error:  # whatever stops a check is a finding here
        return runtime.error_text(error) or repr(error)
    return None


def checks(trial: Trial) -> Iterator[Check]:
    """Capture comes last, so that its failure leaves nothing else unchecked."""
    library, gpu = Library(runtime.library_path()), Gpu()
    yield Check(START, "opening the card", gpu.make_current)
    if trial.sessions:
        from onnxq.diagnosis import nodes, tiny_decoder  # these need onnx

        model, _ = nodes.case_model(all_cases()[0])
        yield Check(START, "opening a session", partial(runtime.session, model, "cuda"))
    yield from _kernel_checks(library, gpu, trial.thorough)
    if not trial.sessions:
        return
    for case in session_cases() if trial.thorough else ():
        yield Check("session", case.name, partial(nodes.check_in_session, case, "cuda"))
    for subject in ("decoding loop", CAPTURE):
        check = partial(tiny_decoder.check, capture=subject == CAPTURE)
        yield Check(subject, f"a tiny decoder's {subject}", check)


def _kernel_checks(library: Library, gpu: Gpu, thorough: bool) -> Iterator[Check]:
    plans: list[tuple[Plan, Case]] = []

    def plan_ahead() -> None:
        layers = cuda_plans.layer_plans(library)
        if not thorough:
            layers = first_of_each(layers, _kind_of_plan)
        plans.extend([*layers, *cuda_plans.format_plans(library)])

    # Planning is the first thing to load the kernels, so it can fail like any check.
    yield Check("plans", "planning", plan_ahead)
    for plan, case in plans:
        yield Check("plans", f"plan {plan}", partial(check_plans, library, case, gpu, [plan]))
    # More tiles than the card runs at once, so that blocks go on to a second one.
    crowded = cuda_cases.matmul(128 * gpu.multiprocessors, 256, 512, "zeros", "constant")
    yield Check("plans", crowded.name, partial(check_case, library, crowded, gpu))

    cases = [*cuda_cases.split_cases(), *cuda_cases.routed_cases(), *all_cases()]
    for case in cases if thorough else first_of_each(cases, _kind_of_case):
        yield Check(case.op, case.name, partial(check_case, library, case, gpu))
    for case in cuda_cases.planned_cases() if thorough else ():
        yield Check("plans", case.name, partial(check_every_plan, library, case, gpu))


def _kind_of_plan(planned: tuple[Plan, Case]) -> Hashable:
    plan, case = planned
    return case.bits, compiled_form(plan), plan.splits > 1


def _kind_of_case(case: Case) -> Hashable:
    """What decides, most of all, which kernels a case runs."""
    if case.op.endswith("Attention"):
        compiled_size = max(64, 1 << (case.attributes["head_size"] - 1).bit_length())
        is_step, in_place = case.shape[1] == 1, "in_place" in case.traits
        if 1 < case.shape[1] <= MOST_STEP_TOKENS:  # these may go to the kernel of a step
            return case.op, "a few tokens"
        if case.op == "CrossAttention" or "sinks" in case.traits:  # branches of the same kernels
            return case.op, is_step
        return case.op, case.dtype, compiled_size, is_step, in_place
    is_aligned = "misaligned" not in case.traits
    if case.op.endswith("MatMul"):  # the plans cover the formats
        is_decode = math.prod(case.shape) <= 8
        has_whole_runs = is_aligned and case.attributes["K"] % 8 == 0
        suits_tensor_cores = is_aligned and case.attributes["K"] % 32 == 0
        has_norm = "norm" in case.attributes
        return case.op, case.dtype, is_decode, has_norm, has_whole_runs, suits_tensor_cores
    has_ragged_rows = bool(case.shape and case.shape[-1] % 8)
    return case.op, case.dtype, is_aligned, has_ragged_rows, case.attributes.get("scope")
